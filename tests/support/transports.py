import pytest

from tests.support.programs import need
from workers.transport import compiled
from workers.transport.build import BuildError


def need_compiled():
    try:
        compiled.library()
    except BuildError as error:
        need(False, f"the compiled transport ({error})")


@pytest.fixture(params=["compiled", "python"])
def transport(request):
    if request.param == "compiled":
        need_compiled()
    return request.param
