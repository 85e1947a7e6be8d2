"""The parameter shapes of real models, in the order of their `parameters()`."""

from collections.abc import Iterator

Shape = tuple[int, ...]


def distilgpt2() -> Iterator[Shape]:
    width = 768
    norm = [(width,), (width,)]
    yield from [(50_257, width), (1_024, width)]
    for _ in range(6):
        yield from [*norm, (width, 3 * width), (3 * width,), (width, width), (width,)]
        yield from [*norm, (width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    yield from norm


def resnet18() -> Iterator[Shape]:
    def convolution(inputs: int, outputs: int, kernel: int) -> list[Shape]:
        return [(outputs, inputs, kernel, kernel), (outputs,), (outputs,)]  # With its batch norm.

    yield from convolution(3, 64, 7)
    inputs = 64
    for outputs in (64, 64, 128, 128, 256, 256, 512, 512):
        yield from convolution(inputs, outputs, 3)
        yield from convolution(outputs, outputs, 3)
        if inputs != outputs:
            yield from convolution(inputs, outputs, 1)
        inputs = outputs
    yield from [(1_000, 512), (1_000,)]
