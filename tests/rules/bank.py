"""Effects on a provider that is a list, with a script of what befalls each send."""

import inspect

from onceward import effect


class Bank:
    def __init__(self):
        self.ledger = []
        self.sends = 0

    @property
    def names(self):
        return [name for name, _, _ in self.ledger]

    def effect(self, name, *script, lookup=True, **terms):
        """Each item of the script befalls one send: an exception raised before anything is
        applied, `lost(...)` for one raised after, or a function to call first."""
        fates = iter(script)

        async def send(key: str, request):
            self.sends += 1
            fate = next(fates, None)
            if isinstance(fate, BaseException):
                raise fate
            if callable(fate) and inspect.isawaitable(waited := fate()):
                await waited
            self.ledger.append((name, key, request))
            if isinstance(fate, tuple):
                raise fate[0]
            return {"done": name}

        made = effect(**{"timeout": 10, "settle": 5, "name": name} | terms)(send)
        if lookup:
            made.lookup(lambda key, _: [{"done": it[0]} for it in self.ledger if it[1] == key])
        return made


def lost(error=None):
    return (error or ConnectionResetError(),)


def whats(action, *kinds):
    return [entry["what"] for entry in action.history if entry["what"] in kinds]
