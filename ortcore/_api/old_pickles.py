"""Opens pickles of version 1, which name each class by the private module that held it then."""

from ortcore_providers._for_core import redirect_pickles

_API = """allocators assignment devices dlpack enums external memory_info options session signature
sparse value_lists"""


def redirect_old_pickles() -> None:
    redirect_pickles(
        "ortcore",
        [
            *(f"_api.{name}" for name in _API.split()),
            "_explain",
            "_explain.records",
            "_memory.memory",
        ],
        CsrView="ortcore:SparseCsrView",
        IndexView="ortcore:SparseIndexView",
        NotShareable="ortcore.errors:NotShareable",
        Request="ortcore._api.session.options:Request",
    )
