import sys

from support import run

CODE = """
import sys, zmqloader
sys.modules["ray"] = None
try:
    zmqloader.ray
except AttributeError as error:
    print(error)
del sys.modules["ray"]
print(zmqloader.ray.start_pools.__name__)
"""


def test_ray_is_an_attribute_or_says_what_to_install():
    advice, name = run([sys.executable, "-c", CODE]).stdout.splitlines()
    assert "pip install 'zmqloader[ray]'" in advice
    assert name == "start_pools"
