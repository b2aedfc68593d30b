"""/openapi.json against the routes and the replies of a real server."""

import re

import jsonschema
import pytest

from monoserve.api.routes import CLIENT_ROUTES, CONTROL_ROUTES, OPEN_ROUTES

JSON = "application/json"


@pytest.fixture(scope="module")
def document(shared_server):
    return shared_server.post("/openapi.json", None)


def operations(document):
    return {(method.upper(), path): one for path, item in document["paths"].items() for method, one in item.items()}


def json_bodies(document):
    contents = {path: one.get("requestBody", {}).get("content", {}) for (_, path), one in operations(document).items()}
    return {path: content[JSON] for path, content in contents.items() if JSON in content}


def validator(document, schema):
    return jsonschema.Draft202012Validator(schema | {"components": document["components"]})


def test_every_route_has_an_entry_with_its_key_and_its_path_parameters(document):
    found = operations(document)
    for tag, routes in {"open": OPEN_ROUTES, "client": CLIENT_ROUTES, "control": CONTROL_ROUTES}.items():
        for route in routes:
            operation = found.pop((route.method, re.sub(r":[^}]*", "", route.path)))
            assert operation["tags"] == [tag] and operation["security"] == ([] if tag == "open" else [{tag: []}])
            in_path = [parameter["name"] for parameter in operation["parameters"] if parameter["in"] == "path"]
            assert in_path == re.findall(r"{(\w+)", route.path)
    assert list(found) == [("GET", "/kv_event_sources")]
    assert {name: key["scheme"] for name, key in document["components"]["securitySchemes"].items()} == {
        "client": "bearer",
        "control": "bearer",
    }


def test_only_routes_that_read_nothing_lack_a_body(document):
    lacking = {
        path for (method, path), one in operations(document).items() if method == "POST" and "requestBody" not in one
    }
    resets = {"/reset_encoder_cache", "/reset_mm_cache"}
    assert lacking == {"/ping", "/resume", "/stop_profile", "/shutdown_weight_transfer_engine"} | resets


def test_each_route_reads_every_field_of_its_body_and_refuses_in_the_stated_shape(server, document):
    schemas, refused = document["components"]["schemas"], 0
    for path, body in json_bodies(document).items():
        shape = validator(document, document["paths"][path]["post"]["responses"]["default"]["content"][JSON]["schema"])
        for name, schema in schemas[body["schema"]["$ref"].rpartition("/")[2]]["properties"].items():
            wrong = [value for value in ([[[]]], {"a": 1}) if not validator(document, schema).is_valid(value)]
            if wrong:  # a field may take anything
                status, reply = server.call(path, {name: wrong[0]})
                assert status == 400 and f"`{name}" in reply["error"]["message"], (path, name, reply)
                shape.validate(reply)
                refused += 1
    assert refused > 150


def test_the_examples_fit_their_schemas_and_succeed(server, document):
    examples = {path: body for path, body in json_bodies(document).items() if "example" in body}
    assert set(examples) == {route.path for route in CLIENT_ROUTES if route.method == "POST"}
    for path, body in examples.items():
        validator(document, body["schema"]).validate(body["example"])
        with server.open(path, body["example"]) as response:
            assert response.status == 200, response.read()
            assert response.headers["Content-Type"] in document["paths"][path]["post"]["responses"]["200"]["content"]
