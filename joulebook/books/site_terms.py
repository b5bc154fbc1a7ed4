"""What a login node needs to work figures out as the site does. No key, path or token is among it."""

from sqlalchemy import Connection

from joulebook.analyzer.assumptions import Assumptions
from joulebook.books.site import Site
from joulebook.core.settings import Grid
from joulebook.core.wire.reports import ClusterTerms, SiteTerms

_NO_CLUSTERS_NAME = " "


def site_terms(connection: Connection, site: Site, since_s: float | None) -> SiteTerms:
    settings = site.settings
    return SiteTerms(
        timezone=settings.site.timezone or str(site.days(connection).zone),
        cluster=settings.site.cluster,
        currency=settings.cost.currency,
        whole=_terms(connection, site.of(_NO_CLUSTERS_NAME), since_s),
        clusters={one.name: _terms(connection, site.of(one.name), since_s) for one in settings.clusters},
    )


def _terms(connection: Connection, site: Site, since_s: float | None) -> ClusterTerms:
    settings, assumptions = site.settings, Assumptions()
    intensity = site.intensity(connection, assumptions)
    return ClusterTerms(
        pue=settings.site.pue,
        price_per_kwh=settings.cost.price_per_kwh,
        hardware=settings.hardware,
        provider=settings.carbon.provider,
        grid=Grid(intensity.average_g_per_kwh, intensity.source, intensity.spans(since_s), assumptions.sentences()),
    )
