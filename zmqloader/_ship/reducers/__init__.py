"""This package has the rules by which values.py and job_pickler.py pickle special values.

- arrays.py pickles arrays and tensors as views of memory.
- memory.py says where an array's bytes lie, and whether they are shared or map a file.
- open_files.py sends a file as its path, and checks that a worker finds the same one.
- file_readers.py pickles text files, compressed files, images, HDF5 files and LMDB handles.
- raw_descriptors.py does the same for a descriptor that is kept as an integer.
- annotations.py pickles annotations, type variables and type aliases.
- sets.py keeps the order of a set.
- nans.py keeps the identity of a NaN.
- containers.py copies subclasses of dict and list without running their methods.
- library_state.py adds what pandas and tokenizers leave out of their pickles.
- loggers.py pickles a logger that was built directly.
- job_contents.py lists the objects in a job, and names the attributes that hold them.
"""
