from tests.generated import operators_page, public_api, schema_table


def test_the_page_of_operators_is_current():
    assert operators_page.PATH.read_text("utf-8") == operators_page.render(), (
        "Run `make docs-generated`."
    )


def test_the_table_of_schemas_is_current():
    assert schema_table.PATH.read_text("utf-8").split("\n") == schema_table.render().split("\n"), (
        "Run `make docs-generated`."
    )


def test_the_snapshot_of_public_names_is_current():
    """The snapshot forbids nothing. It makes a change to the public API show up in review."""
    assert public_api.PATH.read_text("utf-8").splitlines() == public_api.render().splitlines(), (
        "If the change is meant, run `make docs-generated`. If it breaks a documented name, "
        "also give the upgrade step in CHANGELOG.md."
    )
