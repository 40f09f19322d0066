import os
import signal

from hypothesis import HealthCheck, settings

from tests.support.time_budget import TimeBudget

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# A shell's background job starts with Ctrl-C ignored, and many tests send one.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--time-budget",
        type=float,
        metavar="SECONDS",
        help="share about this much time among the test files, and skip the tests that do not fit",
    )


def pytest_configure(config):
    if seconds := config.getoption("time_budget"):
        config.pluginmanager.register(TimeBudget(seconds))
