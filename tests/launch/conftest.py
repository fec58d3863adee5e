from tests.auto.conftest import no_earlier_models, quick_collections  # noqa: F401
