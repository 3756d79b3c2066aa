"""Running work items that send to each other. Each has a thread, and one runs at a time, in a fixed order."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence

from kernels_ref.ir.errors import Deadlock, KernelError, caller, slip
from kernels_ref.ir.formats import Array


class _Abandoned(BaseException):
    """Unwinds a member whose team has failed."""


class Team:
    """Members by rank. A send never blocks; a receive from an empty mailbox hands control back."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._mail: dict[tuple[int, int], deque[tuple[Sequence[Array], str]]] = defaultdict(deque)
        self._waiting: dict[int, tuple[int, str]] = {}
        self._turns: dict[int, threading.Semaphore] = {}
        self._back = threading.Semaphore(0)
        self._failure: BaseException | None = None

    def send(self, sender: int, receiver: int, values: Sequence[Array]) -> None:
        if receiver not in self._turns:
            raise slip(f"rank {sender} sends to rank {receiver}, but {self._name} has ranks {sorted(self._turns)}.")
        self._mail[sender, receiver].append((values, caller()))

    def receive(self, sender: int, receiver: int) -> Sequence[Array]:
        if not self._mail[sender, receiver]:
            self._waiting[receiver] = sender, caller()
            self._back.release()
            self._turns[receiver].acquire()
            if self._failure:
                raise _Abandoned
        return self._mail[sender, receiver].popleft()[0]

    def run(self, members: Mapping[int, Callable[[], None]]) -> None:
        self._turns = {rank: threading.Semaphore(0) for rank in members}
        fresh = deque(members)
        try:
            while not self._failure:
                ready = next((rank for rank, (sender, _) in self._waiting.items() if self._mail[sender, rank]), None)
                if ready is not None:
                    del self._waiting[ready]
                    self._turns[ready].release()
                elif fresh:
                    threading.Thread(target=self._member, args=(members[fresh.popleft()],), daemon=True).start()
                else:
                    break
                self._back.acquire()
            self._failure = self._failure or self._loose_ends()
        finally:
            failure, self._failure = self._failure, self._failure or _Abandoned()
            for rank in self._waiting:
                self._turns[rank].release()
        if failure:
            raise failure

    def _member(self, body: Callable[[], None]) -> None:
        try:
            body()
        except BaseException as error:
            self._failure = self._failure or error
        self._back.release()

    def _loose_ends(self) -> KernelError | None:
        if self._waiting:
            waits = "; ".join(f"rank {rank} waits for rank {sender}" for rank, (sender, _) in self._waiting.items())
            line = next(iter(self._waiting.values()))[1]
            return Deadlock(f"{line}: deadlock in {self._name}: {waits}. Give each receive a send.")
        for (sender, receiver), unread in self._mail.items():
            if unread:
                return KernelError(
                    f"{unread[0][1]}: rank {receiver} of {self._name} never receives this message from rank "
                    f"{sender}. Give each send a receive."
                )
        return None
