"""`promote --branch`: a candidate's change as one commit on top of HEAD, for a pull request."""

import fnmatch
import re
import textwrap
from collections.abc import Collection, Iterable, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import git

from metaharness.agent.blueprint import load_blueprint
from metaharness.core import keys
from metaharness.core.errors import BrokenHarness, InputError
from metaharness.core.paths import without_paths
from metaharness.core.types import Files
from metaharness.harness.commits import Changes, CommittedFolder, check_branch, commit_as_branch
from metaharness.harness.hunks import clashes, merged
from metaharness.harness.names import MEMORY
from metaharness.harness.repository import TAGS, find_object, find_repository, run_git
from metaharness.harness.sources import with_memory
from metaharness.harness.trees import check_files, check_snapshot, could_be_own, is_stray, tree_hash
from metaharness.report.findings import Findings, verdict_of
from metaharness.search.history import Entry
from metaharness.search.origin import PROMOTED
from metaharness.search.records import Origin, ancestry

MEANINGFUL = "hooks.py", "checks.py", "tools.toml", "*.j2"  # in any harness, by being there
MOST_COMMITS = 100  # of the harness's folder, in which an earlier version is sought


@dataclass(frozen=True)
class Delivery:
    folder: Path
    commit: str
    files: list[str]
    kept: list[str]  # those that are not as they were measured
    notes: list[str]  # how the commit differs from the change that was measured


def deliver(entry: Entry, branch: str, to: Path | None, force: bool) -> Delivery:
    check_files(theirs := entry.harness)
    origin = entry.origin or Origin()
    head = _target(entry, origin, to)
    check_branch(repo := head.repo, branch)

    line, start = _line(entry, head), _start(origin, head)
    baseline = line[0]
    if start:
        line.insert(0, _as_committed(start, baseline, origin))
    names = {name for each in line for name in each}
    ours = head.read(names, theirs)
    elsewhere = to is not None and head.path != origin.path
    if elsewhere and not ours and head.entries:
        raise InputError(f"{head.path} holds something that is not a harness. Choose another --to.")
    base = ours if force or (elsewhere and not ours) else _last_held(line, ours, head, start)

    # Links stay links where they can, so they are looked at once their targets are written.
    linked = set(filter(head.is_linked, names))
    changes = _merge(entry, head, *(_only(each, names - linked) for each in (base, ours, theirs)))
    edited = {name for name in linked if baseline.get(name) != theirs.get(name)}
    changes |= _through_links(entry, head, changes, _only(base, edited), edited)
    memory, notes = _memory(entry, head, force)

    new = head.changed(changes | memory)
    if new.commit == find_object(repo, head.commit):
        raise InputError(f"HEAD has all of {entry.name} at {head.path}, so there is no change.")
    # Git cannot read into a submodule, which stays as it is.
    files = _only(theirs, linked) | new.read(names, theirs)
    try:
        load_blueprint(files)
    except BrokenHarness as error:
        raise _conflict(
            entry, head, [f"the merged harness, which would not load ({error})"]
        ) from None

    kept = [name for name in names if _lines(files.get(name)) != _lines(theirs.get(name))]
    if kept := sorted([*kept, *_added(head, start, names)]):
        notes.append(f"HEAD's own changes were kept, and have not been measured: {_listed(kept)}.")
    ahead = (name for name in changes if base.get(name) != baseline.get(name))
    if brought := sorted(ahead) if start and base is line[0] else []:
        notes.append(f"It also holds the baseline's edits that HEAD lacks: {_listed(brought)}.")
    if copies := sorted(name for name in linked if changes.get(name) is not None):
        notes.append(f"These were links, and are now files of their own: {_listed(copies)}.")
    message = _message(entry, notes, with_earlier=bool(brought))
    commit = commit_as_branch(repo, branch, head.commit, new.commit, message)
    written = sorted(with_memory(files, _memory_in(new)))
    return Delivery(Path(repo.working_dir, head.path), commit, written, kept, notes)


def _only(files: Files, names: Collection[str]) -> Files:
    return {name: data for name, data in files.items() if name in names}


def _lines(data: bytes | None) -> bytes | None:
    """Git may change a file's line ends on the way in."""
    return data and data.replace(b"\r\n", b"\n")


def _merge(entry: Entry, head: CommittedFolder, base: Files, ours: Files, theirs: Files) -> Changes:
    if conflicts := clashes(base, ours, theirs):
        raise _conflict(entry, head, conflicts)
    return _between(ours, merged(base, ours, theirs))


def _between(old: Files, new: Files) -> Changes:
    return {name: new.get(name) for name in old | new if old.get(name) != new.get(name)}


def _conflict(entry: Entry, head: CommittedFolder, places: Sequence[str]) -> InputError:
    return InputError(
        f"Nothing was committed: {entry.name} conflicts with what HEAD holds at {head.path}, in "
        f"{', '.join(places)}. Check out the commit that the search began from, promote it there "
        "and merge that branch; or pass --force to replace HEAD's files. If the harness has "
        "moved, name its folder with --to."
    )


def _through_links(
    entry: Entry, head: CommittedFolder, made: Changes, base: Files, names: Collection[str]
) -> Changes:
    """What these linked files still need, after the changes that were `made` to the others."""
    theirs = _only(entry.harness, names)
    changes = _merge(entry, head, base, head.changed(made).read(names, theirs), theirs)
    if beyond := sorted(name for name in changes if name not in head.entries):
        raise InputError(
            f"Nothing was committed: {entry.name} changes {_listed(beyond)}, which HEAD has behind "
            "a link or in a submodule. Promote it with --to to a new folder, and copy that across."
        )
    return changes | {name: None for name in names if name in head.entries and name not in theirs}


def _target(entry: Entry, origin: Origin, to: Path | None) -> CommittedFolder:
    """The harness's folder in HEAD."""
    here = find_repository(Path.cwd())
    if to is None and here and (path := origin.path or _sought(entry, here)):
        repo = here
    elif folder := to or entry.family.folder:
        folder = folder.expanduser().resolve()
        found = find_repository(next(each for each in (folder, *folder.parents) if each.is_dir()))
        if not found:
            raise InputError(f"--branch needs a git repository, and {folder} is in none.")
        repo, path = found, folder.relative_to(Path(found.working_dir).resolve()).as_posix()
    elif not here:
        raise InputError("--branch needs a git repository. Run it in the one that has the harness.")
    else:
        raise InputError(
            f"{entry.name} came from no folder of this repository that is known. Add --to FOLDER "
            "for where the commit is to put it."
        )
    if ".git" in path.lower().split("/") or not path.isprintable():
        raise InputError(f"A commit cannot hold {path!r}. Choose another --to.")
    if not (commit := find_object(repo, "HEAD", "commit")):
        raise InputError("--branch puts a commit on top of HEAD, and HEAD has no commit yet.")
    return CommittedFolder(repo, commit, path)


def _sought(entry: Entry, repo: git.Repo) -> str:
    """The first release recorded no path. It is HEAD's one folder that holds the baseline."""
    if entry.origin or not entry.search or not (commit := find_object(repo, "HEAD", "commit")):
        return ""
    baseline = entry.search.harness(entry.search.candidates[0])
    names = map(PurePosixPath, CommittedFolder(repo, commit, ".").entries)
    paths = (str(name.parent) for name in names if name.name == "harness.toml")
    folders = (CommittedFolder(repo, commit, path) for path in paths)
    found = [each.path for each in folders if each.read(baseline, baseline) == baseline]
    return found[0] if len(found) == 1 else ""


def _line(entry: Entry, head: CommittedFolder) -> list[Files]:
    """The baseline, and each version from there to this one."""
    if entry.search and entry.candidate:
        line = ancestry(entry.search.candidates, entry.candidate.number)
        return [entry.search.harness(each) for each in line]
    first = entry.family.harnesses(Path(head.repo.working_dir, head.path))[:1]
    return [*(first or [{}]), entry.harness]


def _start(origin: Origin, head: CommittedFolder) -> CommittedFolder | None:
    """The harness's folder in the last commit that the baseline and HEAD have in common."""
    if origin.commit and origin.path:
        with suppress(git.GitCommandError):  # this clone lacks it, or the histories are unrelated
            found = run_git(head.repo, "merge-base", "--end-of-options", origin.commit, head.commit)
            return CommittedFolder(head.repo, found.decode().strip(), origin.path)
    return None


def _as_committed(start: CommittedFolder, baseline: Files, origin: Origin) -> Files:
    """The baseline without what it had beyond that commit."""
    names = {*baseline, *origin.edits}
    if start.commit != origin.commit:  # it came from another branch, which may have deleted files
        later = CommittedFolder(start.repo, origin.commit, origin.path).entries
        names |= set(filter(could_be_own, start.entries.keys() - later.keys()))
    return start.read(names, baseline)


def _last_held(
    line: Sequence[Files], ours: Files, head: CommittedFolder, start: CommittedFolder | None
) -> Files:
    """The latest version that HEAD has, or once had: what the user has undone since stays so."""
    names, past = {name for each in line for name in each}, []
    if start and start.commit != head.commit:
        since = f"--max-count={MOST_COMMITS}", f"{start.commit}..{head.commit}", "--", head.path
        commits = run_git(head.repo, "--literal-pathspecs", "rev-list", *since).decode().split()
        past = [CommittedFolder(head.repo, each, head.path).read(names, ours) for each in commits]

    def holds(files: Files, version: Files) -> bool:
        return not clashes(line[0], files, version) and merged(line[0], files, version) == files

    for version in reversed(line[1:]):
        # The candidate itself is asked for by name, even if it was once reverted.
        if any(holds(files, version) for files in [ours, *(() if version is line[-1] else past)]):
            return version
    return line[0]


def _added(head: CommittedFolder, start: CommittedFolder | None, known: Set[str]) -> list[str]:
    """Files that HEAD has gained, and that a harness would take."""
    names = head.entries.keys() - known
    if start:
        return list(filter(could_be_own, names - start.entries.keys()))
    return [name for each in MEANINGFUL for name in fnmatch.filter(names, each) if "/" not in name]


def _memory_in(folder: CommittedFolder) -> Files:
    names = [name for name in folder.entries if name.startswith(MEMORY) and not is_stray(name)]
    return {name.removeprefix(MEMORY): data for name, data in folder.read(names, {}).items()}


def _memory(entry: Entry, head: CommittedFolder, force: bool) -> tuple[Changes, list[str]]:
    """With what to say of it."""
    family, ours, here = entry.family, _memory_in(head), find_repository(Path.cwd())
    if family.private or not (here and Path(here.common_dir).samefile(head.repo.common_dir)):
        with suppress(InputError):  # it was not pushed
            if entry.memory in ({}, ours):
                return {}, []
        return {}, [
            "It was measured with a learned memory, which is left out because it can quote rows "
            "that git does not track. `promote --to FOLDER` writes it."
        ]
    check_snapshot(entry.memory)
    # A memory is learned whole, so two are never mixed.
    if force or not ours or tree_hash(ours) in family.memories or ours == entry.memory:
        return _between(with_memory({}, ours), with_memory({}, entry.memory)), []
    if tree_hash(entry.memory) != family.memories[0]:
        raise _conflict(entry, head, [MEMORY])
    return {}, ["HEAD's own memory was kept, and has not been measured."]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:10]) + (f" and {len(names) - 10:,} more" if len(names) > 10 else "")


def _message(entry: Entry, notes: Sequence[str], with_earlier: bool) -> str:
    """A proposer's words are indented, so that neither git nor Markdown takes them for its own."""
    search, candidate = entry.search, entry.candidate
    if not (search and candidate):
        said = [f"Note that {entry.caveat}."] if entry.caveat else []
        return _joined(["Promote an evaluated harness", *_wrapped([*said, *notes])])
    if search.result and search.result.best.number == candidate.number:
        found = verdict_of(search.result, search.candidates.values())
    else:
        said = [f"On dev, which is provisional: {candidate.outcome}"]
        found = Findings(f"Candidate {candidate.number} has no verdict on test.", said)
        if not all(each.sealed for n, each in search.candidates.items() if n <= candidate.number):
            found.caveats.append("A proposer was not confined, and could have read the dev tasks.")
    verdict = " ".join([found.headline, *found.said]).strip()

    origin = entry.origin or Origin()
    steps = [(each.name, each.hypothesis) for each in origin.earlier if each.led and with_earlier]
    steps += [
        (f"{search.tagged_as}/{each.number}", each.hypothesis)
        for each in ancestry(search.candidates, candidate.number)[1:]
    ]
    more = f", and {len(steps) - 1} more" if len(steps) > 1 else ""
    title, room = " ".join(candidate.title.split()), 72 - len(more)
    parts = [(title if len(title) <= room else f"{title[: room - 3]}...") + more]
    parts += _wrapped([verdict, *found.notes, *found.caveats, *notes])
    parts += ["The hypotheses that led to it:"] if steps else []
    parts += [textwrap.indent(f"{name}: {text}", "    ") for name, text in steps]
    trailers = [*search.conditions.lines()] if search.conditions else []
    trailers += [*origin.lines(), f"{PROMOTED}: {TAGS}/{search.tagged_as}/{candidate.number}"]
    return _joined([*parts, "\n".join(trailers)])


def _wrapped(paragraphs: Iterable[str]) -> list[str]:
    wrapper = textwrap.TextWrapper(72, break_long_words=False, break_on_hyphens=False)
    return [wrapper.fill(without_paths(each)) for each in paragraphs]


def _joined(parts: Sequence[str]) -> str:
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", " ", "\n\n".join(parts))
    return keys.scrubbed(text) + "\n"
