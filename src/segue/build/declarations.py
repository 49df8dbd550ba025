"""Asking a component what it offers, while it is still a spec."""

from segue import protocols
from segue.config.spec import AsIs, Spec


def ask_factory(protocol: type[protocols.Record], component: object) -> protocols.Record:
    """What a component in the settings offers before it is built: its class or function, or the live object."""
    if isinstance(component, Spec):
        return protocols.ask(protocol, component.factory)
    return protocols.ask(protocol, component.value if isinstance(component, AsIs) else None)
