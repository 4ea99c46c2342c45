SIZE = 1
cfg = {"augment": {"gain": 0}}
