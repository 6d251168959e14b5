"""Fixtures for the tests of the gateway's page."""

import contextlib

import pytest

from browsers import Visitor, chromium
from gateways import Gateway


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Gives a visitor to a new gateway. Script errors and outside requests fail the test."""
    with contextlib.ExitStack() as stack:

        def visit(server, **options):
            gateway = stack.enter_context(Gateway(server.address))
            visitor = Visitor(browser, gateway, **options)
            stack.callback(visitor.leave)
            return visitor

        yield visit


@pytest.fixture
def visitor(visit, server):
    return visit(server)
