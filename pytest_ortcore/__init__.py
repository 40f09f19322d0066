"""ortcore's pytest plugin. Every pytest run loads it, so it imports ortcore only when asked."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from ortcore import InferenceSession
    from ortcore.testing._provider_under_test import ProviderUnderTest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ortcore", "ortcore provider conformance")
    group.addoption(
        "--ortcore-provider",
        metavar="NAME",
        help="add the conformance suite for this provider, and give it to the ortcore_* fixtures",
    )
    group.addoption(
        "--ortcore-option",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="an option of that provider; may be repeated",
    )
    group.addoption(
        "--ortcore-timeout",
        type=float,
        default=60.0,
        metavar="SECONDS",
        help="when a case of the suite counts as hung",
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("ortcore_provider"):
        from ortcore.testing._pytest import SuitePlugin

        config.pluginmanager.register(SuitePlugin(config), "ortcore-suite")


@pytest.fixture(scope="session")
def _ortcore_under_test(pytestconfig: pytest.Config) -> ProviderUnderTest:
    if not pytestconfig.getoption("ortcore_provider"):
        pytest.skip("needs --ortcore-provider NAME")
    from ortcore.testing._provider_under_test import ProviderUnderTest
    from ortcore.testing._pytest import read_job

    job = read_job(pytestconfig)
    return ProviderUnderTest(job.target, job.settings)


@pytest.fixture(scope="session")
def ortcore_provider(_ortcore_under_test: ProviderUnderTest) -> str:
    """Return the full name of the provider given with `--ortcore-provider`."""
    return _ortcore_under_test.name


@pytest.fixture
def ortcore_session(
    _ortcore_under_test: ProviderUnderTest, request: pytest.FixtureRequest
) -> Iterator[Callable[..., InferenceSession]]:
    """`ortcore_session(model, fallback=False)` loads a model on that provider, under guards.

    The test ends in an error if a guard byte changed or a buffer leaked.
    """
    from ortcore.testing._pytest import guarded_sessions

    yield from guarded_sessions(_ortcore_under_test, request)
