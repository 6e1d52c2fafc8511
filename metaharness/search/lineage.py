"""A search in git: a commit for each candidate, and an annotated tag with its scores."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import git
from msgspec.structs import replace

from metaharness.core import storage
from metaharness.core.errors import InputError
from metaharness.core.paths import portable, without_paths
from metaharness.core.types import Files, Record
from metaharness.harness.repository import (
    PRIVATE_MEMORY,
    SHARED_MEMORY,
    TAGS,
    find_object,
    own_identity,
    run_git,
    tag_messages,
    write_tree,
)
from metaharness.run.folder import Manifest, read_manifest
from metaharness.run.layout import MANIFEST
from metaharness.run.project import Looks, locked, logs
from metaharness.search.records import Candidate, Conditions, Origin, SearchResult

ELSEWHERE = "searches.jsonl"  # the folders of searches that lie outside the repository


class Annotation(Record, frozen=True):
    run: str
    candidate: Candidate
    conditions: Conditions | None = None
    # On the baseline's tag:
    result: SearchResult | None = None
    looks: Looks | None = None
    first_memory: str = ""  # its hash
    private: bool = True  # git does not track what the memories were learned from


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,63}", name, re.ASCII):
        raise InputError(f"--name {name!r} must be letters, digits, hyphens and underscores.")


def name_of(given: str | None, run_id: str) -> str:
    return given or f"search-{run_id[:6]}"


def read_annotations(repo: git.Repo, name: str) -> list[Annotation]:
    messages = tag_messages(repo, f"{TAGS}/{name}/*").items()
    found = (storage.loads(text[text.find(b"\n{") :], Annotation, tag) for tag, text in messages)
    return sorted(found, key=lambda annotation: annotation.candidate.number)


def conditions_of(manifest: Manifest, root: Path) -> Conditions | None:
    settings = manifest.settings
    if not (manifest.given and "model" in settings):
        return None
    models = {"policy": settings["model"], **settings["role"]}
    return Conditions(
        {role: portable(each["model"], root) for role, each in models.items()},
        portable(manifest.given.tasks, root),
        settings["tasks"][1],
        settings["seed"],
        tuple(portable(each["model"], root) for each in settings.get("also_model", ())),
    )


def run_folder_of(repo: git.Repo, first: Annotation) -> Path | None:
    """The run's folder of the search that has this baseline, if it is on this machine."""
    root = Path(repo.working_dir)
    # The first release gave it from the working folder.
    places = [Path(first.result.run_dir), root / first.result.run_dir] if first.result else []
    logged = logs(ELSEWHERE, root)[0].read(tuple[str, str])
    places += [Path(place) for run, place in logged if run == first.run]
    runs = (each for each in places if (each / MANIFEST).is_file())
    return next((each for each in runs if read_manifest(each).id == first.run), None)


class Lineage:
    def __init__(
        self,
        repo: git.Repo,
        name: str,
        run_folder: Path,
        first_memory: str,
        private: bool,
        proposer_model: str,
    ) -> None:
        self.repo, self.name, self.private = repo, name, private
        self.folder, manifest = Path(repo.working_dir), read_manifest(run_folder)
        run = self._run = manifest.id
        self._first_memory, self._conditions = first_memory, conditions_of(manifest, self.folder)
        self._proposer_model = portable(proposer_model, self.folder)
        earlier = read_annotations(repo, name)
        if any(annotation.run != run for annotation in earlier):
            raise InputError(f"Another search is named {name} in this repository. Change --name.")
        self.tagged = {each.candidate.number: each.candidate for each in earlier}
        self.result = earlier[0].result if earlier else None  # stands until there is a newer one
        self.looks = earlier[0].looks if earlier else None
        self._origin = earlier[0].candidate.origin if earlier else None
        self._run_dir = self._place(run_folder.resolve())
        # Only this run writes them, so a lock is a killed git's.
        for refs in f"refs/tags/{TAGS}", SHARED_MEMORY, PRIVATE_MEMORY:
            for lock in Path(repo.common_dir, refs, name).glob("*.lock"):
                lock.unlink()

    def _place(self, run_folder: Path) -> str:
        """As the tags give it. Where it lies outside the repository, only this machine is told."""
        if run_folder.is_relative_to(root := self.folder.resolve()):
            return run_folder.relative_to(root).as_posix()
        with locked(log := logs(ELSEWHERE, root)[0]):
            if (known := (self._run, str(run_folder))) not in log.read(tuple[str, str]):
                log.append(known)
        return run_folder.name

    def tag(self, number: int) -> str:
        return f"{TAGS}/{self.name}/{number}"

    def commit(self, candidate: Candidate, files: Files, parents: Sequence[Candidate]) -> Candidate:
        """The same candidate always gives the same commit."""
        tree, tag = write_tree(self.repo, files), self.tag(candidate.number)
        if candidate.number in self.tagged and find_object(self.repo, tag) != tree:
            raise InputError(
                f"The tag {tag} holds other files than this run's candidate {candidate.number}, "
                "and is left as it is. Was the run's folder copied, and both copies resumed?"
            )
        if candidate.commit and find_object(self.repo, candidate.commit):
            return candidate
        title, _, body = candidate.hypothesis.partition("\n")
        proposer = portable(candidate.proposer, self.folder)
        trailers = f"Candidate: {self.name}/{candidate.number}\nProposer: {proposer}\n"
        message = "\n\n".join(filter(None, [title, body.strip(), trailers]))
        flags = [flag for parent in parents for flag in ("-p", parent.commit)]
        if (origin := candidate.origin) and origin.parent and find_object(self.repo, origin.parent):
            flags += ["-p", origin.parent]
        env = own_identity(DATE=f"{candidate.time} +0000")
        commit = run_git(
            self.repo, "commit-tree", "--no-gpg-sign", *flags, tree, input=message.encode(), env=env
        )
        return replace(candidate, commit=commit.decode().strip())

    def keep_memory(self, number: int, files: Files) -> None:
        own = f"{self.name}/{number}"
        refs = PRIVATE_MEMORY if self.private else SHARED_MEMORY
        run_git(self.repo, "update-ref", f"{refs}/{own}", write_tree(self.repo, files))
        if self.private and find_object(self.repo, f"{SHARED_MEMORY}/{own}"):
            run_git(self.repo, "update-ref", "-d", f"{SHARED_MEMORY}/{own}")

    def annotate(self, candidate: Candidate) -> None:
        self._origin = candidate.origin or self._origin
        annotation = Annotation(self._run, self._shareable(candidate), self._conditions)
        splits = {"dev": candidate.dev, "test": candidate.test}
        scores = [
            f"{s} {m.score.mean:.1%}" for s, m in splits.items() if m and m.complete and m.score
        ]
        said = [", ".join(scores) or candidate.status]
        about = self._conditions.lines() if self._conditions else []
        about += [f"Proposer's model: {self._proposer_model}"] if self._proposer_model else []
        said += ["\n".join([*about, *(self._origin or Origin()).lines()])]
        said += [f"Memory: {candidate.memory}"] if candidate.memory else []
        if self.result and candidate.number == self.result.best.number:
            said += [" ".join(each.split()) for each in self.result.caveats]
        if candidate.number == 0:
            result = self.result and replace(
                self.result,
                run_dir=self._run_dir,
                repository=".",
                stop_detail=without_paths(self.result.stop_detail),
            )
            more = {"first_memory": self._first_memory, "private": self.private}
            annotation = replace(annotation, result=result, looks=self.looks, **more)
        message = "".join(f"{part}\n\n" for part in said).encode() + storage.dumps(annotation)
        flags = "--annotate", "--force", "--no-sign", "--cleanup=verbatim", "--file=-"
        tag = self.tag(candidate.number)
        run_git(self.repo, "tag", *flags, tag, candidate.commit, input=message, env=own_identity())

    def _shareable(self, candidate: Candidate) -> Candidate:
        """What a failed episode said can quote its task, and name this machine's folders."""
        changes: dict[str, Any] = {"proposer": portable(candidate.proposer, self.folder)}
        for split in "train", "dev", "test":
            if found := getattr(candidate, split):
                said = found.failures.items()
                failures = {stop: "" if self.private else without_paths(t) for stop, t in said}
                changes[split] = replace(found, failures=failures)
        return replace(candidate, **changes)
