"""`joulebook token`: makes, lists and revokes the watcher's tokens, in its database."""

import re
import time
from argparse import ArgumentParser, Namespace
from functools import partial

from joulebook.cli.arguments import Actions, add_database_argument, open_database, typed_span_s
from joulebook.cli.output import ROW_FORMATS, add_output_arguments, write_rows
from joulebook.cli.progress import say
from joulebook.core.errors import InputError, JoulebookError, UsageError
from joulebook.core.hostlist import expand_hosts
from joulebook.core.settings import Settings
from joulebook.core.wire import ROLES, USER_NAME
from joulebook.core.zones import parse_time, utc_text
from joulebook.io.secrets import read_secret

_LAST_EXPIRY_S = 253_402_214_400  # the year 9999


def add_arguments(parser: ArgumentParser) -> None:
    action = Actions(parser, add_database_argument).add

    add = action("create", "make a token and print it, this once", _create).add_argument
    add("--role", choices=ROLES, required=True, help="what it may do")
    add("--user", metavar="U", help="whose it is; a user's token sees this user's jobs")
    add("--nodes", metavar="HOSTLIST", help="the only nodes that a collector's token may send for, as in n[01-16]")
    add("--per-node", action="store_true", help="make one for each of --nodes, and print lines of NODE TOKEN")
    add("--cluster", metavar="NAME", help="the only cluster that a collector's token may send for")
    add("--expires", metavar="WHEN", help="as in 12h, 90d or 2027-03-01 (default: never)")

    add_output_arguments(action("list", "show the tokens, without their secrets", _list), ROW_FORMATS)

    which = action("revoke", "end a token, within seconds", _revoke).add_mutually_exclusive_group(required=True)
    which.add_argument("id", nargs="?", metavar="ID", help="its number in `token list`")
    which.add_argument("--token-file", metavar="FILE", help="a file that holds it")

    add = action("reinstate", "let tokens work again that a restore has suspended", _reinstate).add_argument
    add("ids", nargs="+", metavar="ID", help="its number in `token list`, or a range such as 5-204")

    add = action("sign-out", "end a user's browser sessions and unused links", _sign_out).add_argument
    add("user", metavar="USER", help="whose")


def _create(arguments: Namespace, settings: Settings) -> None:
    role, user, nodes, now_s = arguments.role, arguments.user, arguments.nodes, time.time()
    if role == "user" and user is None:
        raise UsageError("a user's token sees one user's jobs. Name the user with --user.")
    if user is not None and not USER_NAME.fullmatch(user):
        raise UsageError(f"--user {user!r} is not a user's name.")
    if nodes is not None:
        _check_nodes(nodes, role)
    elif arguments.per_node:
        raise UsageError("--per-node needs the nodes. Name them with --nodes, as in n[01-16].")
    if (cluster := arguments.cluster) is not None:
        if role != "collector":
            raise UsageError("--cluster is for a token with --role collector.")
        settings.check_cluster(cluster)
    expires_s = None if arguments.expires is None else _expiry_s(arguments.expires, now_s, settings)
    with open_database(arguments, settings, create=True) as database:
        from joulebook.store.tokens import create_token

        listed = user if role == "admin" and user in settings.web.admins else None
        create = partial(
            create_token, role=role, now_s=now_s, user=user, cluster=cluster, expires_s=expires_s, listed_admin=listed
        )
        if arguments.per_node:
            names = dict.fromkeys(expand_hosts(nodes))
            print(*database.write(lambda into: [f"{name} {create(into, nodes=name)}" for name in names]), sep="\n")
        else:
            print(database.write(partial(create, nodes=nodes)))
    if role == "collector" and nodes is None:
        say("this token may send for any node. To give each node its own, add --nodes HOSTLIST --per-node.")


def _check_nodes(nodes: str, role: str) -> None:
    if role != "collector":
        raise UsageError("--nodes is for a token with --role collector.")
    try:
        if not expand_hosts(nodes):
            raise UsageError("--nodes names no node. Leave it out to allow every node.")
    except InputError as error:
        raise UsageError(f"--nodes: {error}") from None


def _expiry_s(text: str, now_s: float, settings: Settings) -> int:
    if (span_s := typed_span_s(text)) is not None:
        expires_s = now_s + span_s
    else:
        try:
            expires_s = parse_time(text, settings.zone)
        except UsageError:
            raise UsageError(f"--expires {text!r} is not a span or a time, such as 12h, 90d or 2027-03-01.") from None
    if expires_s <= now_s:
        raise UsageError(f"--expires {text} is not in the future.")
    return min(int(expires_s + 0.999), _LAST_EXPIRY_S)


def _list(arguments: Namespace, settings: Settings) -> None:
    with open_database(arguments, settings) as database, database.read() as connection:
        from joulebook.store.tokens import all_tokens

        rows = [
            {name: getattr(token, name) for name in ("id", "role", "user", "nodes", "cluster")}
            | {
                "created": utc_text(token.created_s),
                "expires": token.expires_s and utc_text(token.expires_s),
                "state": token.state(time.time()),
            }
            for token in all_tokens(connection)
        ]
    shown = [{name.capitalize(): str(value or "-") for name, value in row.items()} for row in rows]
    write_rows(rows, arguments, document={"tokens": rows}, draw=lambda screen: screen.records(shown))
    if not rows:
        say("there is no token. `joulebook token create` makes one.")


def _revoke(arguments: Namespace, settings: Settings) -> None:
    if arguments.id is not None and not re.fullmatch(r"[0-9]{1,18}", arguments.id):
        # It may be the secret itself, so it is not repeated.
        raise UsageError("name the token by its number in `joulebook token list`, or with --token-file.")
    with open_database(arguments, settings) as database:
        from joulebook.store.tokens import find_token, revoke_token

        if arguments.id is None:
            token = database.fetch(find_token, read_secret(arguments.token_file))
            token_id = token.id if token else None
        else:
            token_id = int(arguments.id)
        if token_id is None or not database.write(partial(revoke_token, token_id=token_id, now_s=time.time())):
            raise JoulebookError(f"{database.name} has no such token. `joulebook token list` shows its tokens.")
    say(f"token {token_id} is revoked")


def _reinstate(arguments: Namespace, settings: Settings) -> None:
    spans = []
    for text in arguments.ids:
        if not (found := re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", text)):
            raise UsageError("name the tokens by their numbers in `joulebook token list`, as in 2 5-204.")
        spans.append((int(found[1]), int(found[2] or found[1])))
    with open_database(arguments, settings) as database:
        from joulebook.store.tokens import reinstate_tokens

        if not (count := database.write(partial(reinstate_tokens, spans=spans))):
            raise JoulebookError(
                "none of those is suspended, and a revoked token stays so. See `joulebook token list`."
            )
    say(f"tokens that work again: {count}")


def _sign_out(arguments: Namespace, settings: Settings) -> None:
    if not USER_NAME.fullmatch(arguments.user):
        raise UsageError(f"{arguments.user!r} is not a user's name.")
    with open_database(arguments, settings) as database:
        from joulebook.store.tokens import end_sessions_of

        ended = database.write(partial(end_sessions_of, user=arguments.user))
    say(f"sessions and links of {arguments.user} that were ended: {ended}")
