from tests.quick_gc import quick_collections  # noqa: F401
