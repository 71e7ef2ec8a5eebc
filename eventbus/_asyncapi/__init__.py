"""Describes a bus as an AsyncAPI 3 document. It does no I/O, and calls no handler."""

from typing import Any

from eventbus._asyncapi.document import Document
from eventbus._asyncapi.operations import operations_of
from eventbus._runtime import Core


def document_of(core: Core) -> dict[str, Any]:
    """The document for a bus as it is now, in plain JSON values."""
    with core.runtime.lock:
        document, operations = Document(core.runtime), list(operations_of(core))
    for operation in operations:  # Making a schema may run the application's code, so not locked.
        document.add(operation)
    return document.finished()
