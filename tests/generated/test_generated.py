from tests.generated import operators_page, public_api


def test_the_page_of_operators_is_current():
    assert operators_page.PATH.read_text("utf-8") == operators_page.render(), (
        "Run `make docs-generated`."
    )


def test_no_public_name_or_signature_has_changed():
    missing = set(public_api.PATH.read_text().splitlines()) - set(public_api.render().splitlines())
    assert not missing, "Programs and plugins rely on these. See 'How the contract grows'."


def test_every_public_name_is_in_the_snapshot():
    added = set(public_api.render().splitlines()) - set(public_api.PATH.read_text().splitlines())
    assert not added, (
        "A public name is for ever. If these are meant to be, run `make docs-generated`."
    )
