"""Sees to what is still open when the interpreter ends."""

from __future__ import annotations

import atexit
import contextlib
import os
import weakref
from typing import TYPE_CHECKING

from . import _native
from ._errors import Error

if TYPE_CHECKING:
    from ._log import Log
    from ._node import Node

logs: weakref.WeakSet[Log] = weakref.WeakSet()
# A node serves its cluster whether or not anything refers to it.
nodes: set[Node] = set()


@atexit.register
def _finish() -> None:
    """Logs stay open, for later exit handlers. Nodes must stop, since they call into Python."""
    _native.begin_exit()
    for finish in [log.sync for log in logs] + [node.close for node in nodes]:
        with contextlib.suppress(Error):
            finish()
    _native.end_logging()


os.register_at_fork(after_in_child=nodes.clear)
