from lab.registry import register


@register
def negate(value):
    return -value
