"""The pytest plugin behind `make quick`: it runs a part of every test file, in a fixed time.

Each file gets an equal share of the time, so adding tests does not make the run longer.
"""

import collections

import pytest


class TimeBudget:
    def __init__(self, seconds):
        self._seconds = seconds
        self._share = seconds
        self._spent = collections.Counter()

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config, items):
        """Drop slow tests, and run the first case of each function before any second case."""
        slow, files, seen = [], collections.defaultdict(list), collections.Counter()
        for item in items:
            if item.get_closest_marker("slow"):
                slow.append(item)
            else:
                function = item.nodeid.partition("[")[0]
                files[item.path].append((seen[function], item))
                seen[function] += 1
        config.hook.pytest_deselected(items=slow)
        items[:] = [
            item for cases in files.values() for _, item in sorted(cases, key=lambda case: case[0])
        ]
        self._share = self._seconds / max(len(files), 1)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        if self._spent[item.location[0]] > self._share:
            pytest.skip("this file has used its share of --time-budget")

    def pytest_runtest_logreport(self, report):
        self._spent[report.location[0]] += report.duration
