"""Each cluster's view of the books, and its manager."""

from copy import copy
from weakref import WeakKeyDictionary

from joulebook.books.books import Books
from joulebook.core.errors import JoulebookError, SettingsError
from joulebook.managers.lookup import local_manager
from joulebook.managers.protocol import Manager

_views: WeakKeyDictionary[Books, list[Books]] = WeakKeyDictionary()


def cluster_books(books: Books) -> list[Books]:
    """The same database under each cluster's own settings. A site without [[clusters]] is its only cluster."""
    if not books.site.settings.clusters:
        return [books]
    if books not in _views:
        views = [copy(books) for _ in books.site.settings.clusters]
        for view, site in zip(views, books.site.clusters()):
            view.site = site
        _views.setdefault(books, views)
    return _views[books]


def books_of(books: Books, cluster: str | None) -> Books:
    """The whole site's, for a cluster that no entry names."""
    return next((own for own in cluster_books(books) if cluster and own.site.cluster == cluster), books)


def cluster_managers(books: Books, only: str | None = None) -> list[tuple[Books, Manager | None]]:
    """Asks no manager anything, so one that is down stops nothing here."""
    found: list[tuple[Books, Manager | None]] = []
    reached: list[tuple[object, str | None]] = []
    for own in cluster_books(books):
        settings = own.site.settings
        if only not in (None, settings.cluster):
            continue
        try:
            manager = local_manager(settings)
        except JoulebookError as error:
            raise type(error)(own.site.about(str(error))) from None
        if manager and settings.cluster:
            way = (manager.abilities.title, settings.manager.rest_url, settings.manager.environment, settings.managers)
            if twin := next((name for other, name in reached if other == way), None):
                raise SettingsError(
                    f"the clusters {twin} and {settings.cluster} would both ask the same {way[0]}. Give each its own "
                    'rest_url or environment under [clusters.manager], or kind = "none".'
                )
            reached.append((way, settings.cluster))
        found.append((own, manager))
    return found


def task_name(work: str, books: Books) -> str:
    return work if books.site.cluster is None else f"{work} of {books.site.cluster}"
