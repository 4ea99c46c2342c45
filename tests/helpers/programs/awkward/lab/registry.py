from lab.common import Twelve

TRANSFORMS = {}


def register(function):
    TRANSFORMS[function.__name__] = function
    return function


@register
def double(value):
    return 2 * value


class Named(Twelve):
    def __init__(self, *names):
        self.names = names

    def __getitem__(self, value):
        for name in self.names:
            value = TRANSFORMS[name](value)
        return value
