"""Write an edge-agent plugin as one function over one event.

interceptor.py defines `intercept(config, event, out)`, or bucketer.py `assign(config, event, buckets)`.
If the module has a class `Config`, `config` is one instance of it, made with the `config` table's keys as
arguments; otherwise it is the table itself. It lives as long as the plugin does, so it also holds state.
"""

from .batch import Event, Output
from .host import count, log

__all__ = ["Event", "Output", "count", "log"]
