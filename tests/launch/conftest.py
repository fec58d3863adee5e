from tests.auto.conftest import no_earlier_models  # noqa: F401
