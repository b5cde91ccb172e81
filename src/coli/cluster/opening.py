"""The way to a cluster for code that must also work without Dask."""

from typing import TYPE_CHECKING

from coli.cluster.access import Access, require_extra
from coli.progress import Progress
from coli.settings import Settings

if TYPE_CHECKING:
    from coli.cluster.driver import Cluster


def connected(settings: Settings, progress: Progress) -> "Cluster":
    access = Access.of(settings)
    require_extra()
    from coli.cluster.driver import Cluster

    return Cluster(access, settings, progress)
