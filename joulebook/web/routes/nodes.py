"""The nodes, and how their collectors are doing."""

from typing import Annotated

from fastapi import APIRouter, Response

from joulebook.core.wire import NODES_PATH, NodeList
from joulebook.web.access import NODE_READERS, client_for
from joulebook.web.bodies import json_response
from joulebook.web.callers import Caller
from joulebook.web.context import TheBooks, require
from joulebook.web.openapi import answers

router = APIRouter()


# A plain function, so FastAPI runs it on a thread.
@router.get(NODES_PATH, responses=answers(NodeList))
def list_nodes(books: TheBooks, caller: Annotated[Caller, require(*NODE_READERS)]) -> Response:
    """When each node was last heard from, whether it is silent, and how far its clock is from the watcher's."""
    return json_response(client_for(books, caller).nodes())
