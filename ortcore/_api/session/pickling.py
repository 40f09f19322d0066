"""The pickled state of a session: its recipe, and the digests of the files that it names."""

from __future__ import annotations

from typing import Any

from ortcore._api.session.options import PICKLE_VERSION, Request, check_pickle_version
from ortcore._api.session.recipe import Recipe
from ortcore._loading.files.fingerprints import Fingerprints
from ortcore.errors import Fail
from ortcore_providers import Constant


def to_state(recipe: Recipe, files: Fingerprints) -> dict[str, Any]:
    source = recipe.source
    return {
        "version": PICKLE_VERSION,
        "model": source.SerializeToString() if hasattr(source, "SerializeToString") else source,
        "digests": {location: file.digest() for location, file in files.items()},
        # The originals may have changed since, and only the first session saves its model.
        "options": recipe.options._with(_initializers={}, optimized_model_filepath=""),
        "initializers": {name: each.numpy() for name, each in recipe.initializers.items()},
        "requests": [request.pickled() for request in recipe.requests],
        "may_fall_back": recipe.may_fall_back,
    }


def to_recipe(state: dict[str, Any]) -> Recipe:
    check_pickle_version(state, "session")
    initializers = {name: Constant.from_numpy(each) for name, each in state["initializers"].items()}
    requests = [Request(*each) for each in state["requests"]]
    return Recipe(state["model"], state["options"], initializers, requests, state["may_fall_back"])


def check_digests(state: dict[str, Any], files: Fingerprints) -> None:
    for location, file in files.items():
        if file.digest() != state["digests"].get(location):
            raise Fail(
                f"{file.path!r} is not the file that the pickled session was created from: its "
                "content has changed. Put that file back, or create a new session."
            )
