"""Gathering a single storage: a weight that is unwrapped, or is used outside its module's call."""

import threading
import weakref

from shardtensor import internals
from shardtensor.comm import process
from shardtensor.tensor.storage import Storage
from shardtensor.training import copies, membership
from shardtensor.training.copies import User, WholeCopy


class LoneUnit:
    """One storage's gathered copy. It is shared by all its users, and freed with the last."""

    def __init__(self, store: Storage) -> None:
        self.store = store
        self.users: list[User] = []
        self._copy: WholeCopy | None = None

    @staticmethod
    def of(store: Storage) -> "LoneUnit":
        key = store, threading.get_ident()
        return _in_use.get(key) or _in_use.setdefault(key, LoneUnit(store))

    def release(self, user: User) -> None:
        self.users.remove(user)
        if not self.users:
            self._free()

    def copy(self, op: object) -> WholeCopy:
        """The whole copy, which is gathered again if the storage has changed."""
        copy, store = self._copy, self.store
        store.run_pending_work()
        if copy is not None and copy.is_current and not store.is_resident:
            return copy
        del copy
        self._free()
        whole = copies.gather_whole(store, op)
        with internals.without_torch_functions():
            self._copy = new = WholeCopy.on(whole, store, self)
            if not store.is_resident or whole.untyped_storage().nbytes() == whole.nbytes:
                copies.mark(whole, lambda _: new)
        return new

    def note_write(self, store: Storage, *, is_counted: bool) -> None:
        if (unit := membership.unit_of(store)) is not None and (copy := self._copy) is not None:
            unit.follow(store, lambda _: copy.whole)

    def _free(self) -> None:
        if (copy := self._copy) is not None:
            self._copy = None
            with internals.outside_user_modes():
                copies.unmark(copy.buffer)


_in_use = process.owned(weakref.WeakValueDictionary[tuple[Storage, int], LoneUnit]())
