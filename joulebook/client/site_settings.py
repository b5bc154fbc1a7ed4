"""Completes a login node's settings with the site's, for the commands that work figures out there."""

import logging
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from joulebook.client.places import Places
from joulebook.core.errors import JoulebookError
from joulebook.core.settings import Grid, Settings, names_a_source
from joulebook.core.settings.clusters import Cluster, ClusterCost
from joulebook.core.zones import site_zone

if TYPE_CHECKING:
    from joulebook.core.wire.reports import ClusterTerms, SiteTerms

logger = logging.getLogger(__name__)

_WAIT_S = 3.0


def for_reading(places: Places) -> Settings:
    """Files are worked out here. A watcher has its figures already, and only its zone is needed, for dates."""
    own, source = places.settings, places.source()
    if source == "watcher" and own.site.timezone is None:
        with suppress(JoulebookError, OSError):  # The question that follows will say what is wrong.
            return replace(own, site=replace(own.site, timezone=_site_terms(places, time.time()).timezone))
    return with_site_settings(places) if places.files else own


def with_site_settings(places: Places, since_s: float | None = None) -> Settings:
    """What the settings leave out comes from the watcher that they name. `since_s` is the earliest time of interest.

    It never fails, since the work can be done without. The settings' `notes` say what became of it.
    """
    own = places.settings
    if own.watcher.url is None:
        return own
    try:
        return _completed(own, _site_terms(places, since_s))
    except (JoulebookError, OSError) as error:
        cause = str(error).rstrip(".")
    logger.warning("going on without the site's PUE, price, carbon data and hardware: %s", cause)
    note = f"The watcher could not give the site's PUE, price, carbon data and hardware: {cause}."
    return replace(own, notes=(f"{note} This machine's settings and the defaults stand in.",))


def _site_terms(places: Places, since_s: float | None) -> "SiteTerms":
    # Imported here, since most reports name no watcher.
    from concurrent.futures import Future

    settings, options, asked = places.settings, places.settings.watcher, Future["SiteTerms"]()
    if options.munge_user is not None and not os.access(settings.path(options.token_file or ""), os.R_OK):
        # On a compute node, the token is the collector's.
        settings = replace(settings, watcher=replace(options, token_file=None))
    watcher = Places(settings, watcher=places.watcher_url(), token_file=places.token_file)

    def ask() -> None:
        try:
            with watcher.open_client(timeout_s=_WAIT_S) as client:
                asked.set_result(client.site_terms(since_s))
        except Exception as error:
            asked.set_exception(error)

    # A thread, since the look-up of a host's name has no time limit.
    threading.Thread(target=ask, daemon=True).start()
    try:
        terms = asked.result(_WAIT_S)
    except TimeoutError:
        raise JoulebookError(f"it did not answer within {_WAIT_S:g} s") from None
    site_zone(terms.timezone)  # This machine may not know it.
    return terms


def _completed(own: Settings, site: "SiteTerms") -> Settings:
    taken: dict[str, None] = {}
    # A price is of no use in another currency.
    takes_price = own.cost.currency in (None, site.currency)
    grids: dict[str | None, Grid] = {}

    def completed(here: Settings, name: str | None) -> "ClusterTerms":
        theirs, carbon = site.clusters.get(name or "", site.whole), here.carbon
        pue, price = here.site.pue or theirs.pue, here.cost.price_per_kwh
        price = theirs.price_per_kwh if price is None and takes_price else price
        # A node takes the first entry that matches.
        hardware = (*here.hardware, *(entry for entry in theirs.hardware if entry not in here.hardware))
        # Only the watcher has a provider's values.
        if carbon.file is None and (not names_a_source(carbon) or (carbon.provider or "") == theirs.provider):
            grids[name] = theirs.grid
        changes = {
            "PUE": pue != here.site.pue,
            "price": price != here.cost.price_per_kwh,
            "carbon data": name in grids,
            "hardware": hardware != here.hardware,
        }
        taken.update(dict.fromkeys(what for what, changed in changes.items() if changed))
        return replace(theirs, pue=pue, price_per_kwh=price, hardware=hardware)

    whole, named = completed(own, None), {one.name: one for one in own.clusters}
    clusters = []
    for name in named | site.clusters:
        terms = completed(own.for_cluster(name), name)
        cluster = named.get(name) or Cluster(name=name)
        cost = ClusterCost(price_per_kwh=terms.price_per_kwh)
        clusters.append(replace(cluster, pue=terms.pue, hardware=terms.hardware, cost=cost))
    if own.site.timezone is None:
        taken["time zone"] = None
    return replace(
        own,
        site=replace(
            own.site,
            pue=whole.pue,
            timezone=own.site.timezone or site.timezone,
            cluster=own.site.cluster or site.cluster,
        ),
        cost=replace(
            own.cost,
            price_per_kwh=whole.price_per_kwh,
            currency=site.currency if "price" in taken else own.cost.currency,
        ),
        hardware=whole.hardware,
        clusters=tuple(clusters),
        grids=grids,
        notes=(f"The site's watcher gave the {_listed(list(taken))}.",) if taken else (),
    )


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))
