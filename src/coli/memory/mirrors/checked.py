"""Reads with mirrors, such that no copy's damage reaches a buffer unseen."""

from coli.checkpoint.layout import ALIGNMENT
from coli.checkpoint.store import Extent
from coli.compute.cpu.jit import Bytes, Ints
from coli.memory.checksums import BlockChecksums, Verifier, checksum
from coli.memory.files import Damaged, Location, OpenFiles
from coli.memory.mirrors.copies import Copy, Mirrors
from coli.memory.mirrors.failover import Failover
from coli.memory.mirrors.striping import Stripe


class MirroredReads:
    """When no copy can help, the primary's OSError is raised."""

    def __init__(self, mirrors: Mirrors, files: OpenFiles, remedy: str) -> None:
        self.failover = Failover(mirrors, files, remedy)
        self._primary, self._files = mirrors.primary, files

    def read(self, extent: Extent, buffer: Bytes, check: Verifier | None) -> None:
        stripes = self.failover.read(self.failover.locate(extent), buffer, extent.size)
        if check and not check(buffer):
            self._mend(extent, buffer, check, stripes)

    def read_each(self, extent: Extent, buffers: Bytes, offsets: Ints, sizes: Ints) -> int:
        """Small reads within the extent, from the first copy that is ready. The caller redoes failures."""
        places = self.failover.locate(extent)
        copy = self.failover.ready_first(places)[0]
        with self.failover.watching(places, copy):
            done = self._files.read_each(places[copy], buffers, offsets, sizes)
        if done:
            self.failover.count(copy, int((sizes + -sizes % ALIGNMENT)[:done].sum()))
        return done

    def _mend(self, extent: Extent, buffer: Bytes, check: Verifier, stripes: list[Stripe]) -> None:
        """Try each copy alone. The one that passes shows whose stripes were wrong."""
        suspects = {stripe: checksum(buffer[stripe.start : stripe.stop]) for stripe in stripes}
        places, errors = self.failover.locate(extent), dict[Copy, OSError]()
        for copy in self.failover.ready_first(places):
            self._files.forget(places[copy].path)  # a mended file is a new one under the same name
            try:
                self.failover.read({copy: places[copy]}, buffer, extent.size)
            except OSError as error:
                errors[copy] = error
                continue
            if check(buffer):
                guilty = [p.copy for p, was in suspects.items() if was != checksum(buffer[p.start : p.stop])]
                self._blame(places, errors | {other: Damaged() for other in guilty if other is not copy})
                return
            errors[copy] = Damaged()
        raise errors[self._primary]

    def verify(self, extent: Extent) -> BlockChecksums:
        """From the first copy that passes."""
        places, errors = self.failover.locate(extent), dict[Copy, OSError]()
        for copy in self.failover.ready_first(places):
            try:
                with self.failover.watching(places, copy):
                    blocks = BlockChecksums(extent, self._files.chunks(places[copy], extent.size))
            except OSError as error:
                errors[copy] = error
                self.failover.cool_down(copy, places[copy].path)
            else:
                self.failover.count(copy, extent.size)
                self._blame(places, errors)
                return blocks
        raise errors[self._primary]

    def _blame(self, places: dict[Copy, Location], errors: dict[Copy, OSError]) -> None:
        for copy in errors.keys() & places.keys():
            self.failover.report_failure(copy, places[copy].path, errors[copy])
