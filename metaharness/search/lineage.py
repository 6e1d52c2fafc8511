"""A search in git: a commit for each candidate, and an annotated tag with its scores."""

import re
from collections.abc import Sequence
from pathlib import Path
from tempfile import NamedTemporaryFile

import git
from msgspec.structs import replace

from metaharness import storage
from metaharness.errors import InputError
from metaharness.harness.repository import MEMORY_TAGS, TAGS, write_tree
from metaharness.search.records import Candidate, SearchResult
from metaharness.types import Files, Record

# Fixed, so that a search works where git has no identity, and its commits can be made again.
AUTHOR = git.Actor("metaharness", "metaharness@localhost")


class Annotation(Record, frozen=True):
    run: str
    candidate: Candidate
    result: SearchResult | None = None  # on the baseline's tag


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,63}", name, re.ASCII):
        raise InputError(f"--name {name!r} must be letters, digits, hyphens and underscores.")


def read_annotations(repo: git.Repo, name: str) -> list[Annotation]:
    tags = repo.git.tag("--list", f"{TAGS}/{name}/*").split()
    messages = {tag: repo.git.cat_file("-p", tag) for tag in tags}
    found = (storage.loads(m[m.find("\n{") :].encode(), Annotation, t) for t, m in messages.items())
    return sorted(found, key=lambda annotation: annotation.candidate.number)


class Lineage:
    def __init__(self, repo: git.Repo, name: str, run: str) -> None:
        self._repo, self.name, self._run = repo, name, run
        repo.git.update_environment(
            GIT_COMMITTER_NAME=AUTHOR.name, GIT_COMMITTER_EMAIL=AUTHOR.email
        )
        earlier = read_annotations(repo, name)
        self.result = earlier[0].result if earlier else None  # stands until there is a newer one
        if any(annotation.run != run for annotation in earlier):
            raise InputError(f"Another search is named {name} in this repository. Change --name.")
        for tags in TAGS, MEMORY_TAGS:  # only this run writes them, so a lock is a killed git's
            for lock in Path(repo.common_dir, "refs/tags", tags, name).glob("*.lock"):
                lock.unlink()

    @property
    def folder(self) -> Path:
        return Path(self._repo.working_dir)

    def tag(self, number: int) -> str:
        return f"{TAGS}/{self.name}/{number}"

    def commit(self, candidate: Candidate, files: Files, parents: Sequence[Candidate]) -> Candidate:
        """The same candidate always gives the same commit."""
        repo, date = self._repo, f"{candidate.time} +0000"
        title, _, body = candidate.hypothesis.partition("\n")
        trailers = f"Candidate: {self.name}/{candidate.number}\nProposer: {candidate.proposer}\n"
        commit = git.Commit.create_from_tree(
            repo,
            git.Tree(repo, bytes.fromhex(write_tree(repo, files))),
            "\n\n".join(filter(None, [title, body.strip(), trailers])),
            parent_commits=[repo.commit(parent.commit) for parent in parents],
            author=AUTHOR,
            committer=AUTHOR,
            author_date=date,
            commit_date=date,
        )
        return replace(candidate, commit=commit.hexsha)

    def keep_memory(self, number: int, files: Files) -> None:
        tag = f"refs/tags/{MEMORY_TAGS}/{self.name}/{number}"
        self._repo.git.update_ref(tag, write_tree(self._repo, files))

    def annotate(self, candidate: Candidate) -> None:
        result = self.result if candidate.number == 0 else None
        splits = {"dev": candidate.dev, "test": candidate.test}
        scores = [
            f"{s} {m.score.mean:.1%}" for s, m in splits.items() if m and m.complete and m.score
        ]
        memory = f"Memory: {candidate.memory}\n\n" if candidate.memory else ""
        message = f"{', '.join(scores) or candidate.status}\n\n{memory}".encode()
        with NamedTemporaryFile() as file:  # the scores can be too long for a command line
            file.write(message + storage.dumps(Annotation(self._run, candidate, result)))
            file.flush()
            flags = (
                "--annotate",
                "--force",
                "--no-sign",
                "--cleanup=verbatim",
                f"--file={file.name}",
            )
            self._repo.git.tag(*flags, self.tag(candidate.number), candidate.commit)
