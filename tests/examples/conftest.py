from tests.operations.support import one_thread  # noqa: F401
