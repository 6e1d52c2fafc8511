"""Trees in git. Nothing here touches HEAD, the index or a working file."""

import re
from contextlib import suppress
from io import BytesIO
from pathlib import Path

import git
from gitdb import IStream, LooseObjectDB

from metaharness.errors import BrokenHarness, InputError
from metaharness.harness.trees import is_clutter, tree_hash
from metaharness.types import Files

TAGS = "mh"  # mh/SEARCH/N is a candidate
MEMORY_TAGS = "mh-memory"  # mh-memory/SEARCH/N keeps its memory snapshot, a bare tree


def find_repository(folder: Path) -> git.Repo | None:
    with suppress(git.InvalidGitRepositoryError, git.NoSuchPathError):
        return git.Repo(folder, search_parent_directories=True)
    return None


def project_root() -> Path:
    repo = find_repository(Path.cwd())
    return Path(repo.working_dir) if repo else Path.cwd()


def write_tree(repo: git.Repo, files: Files) -> str:
    objects = LooseObjectDB(str(Path(repo.common_dir) / "objects"))

    def store(kind: bytes, body: bytes) -> bytes:
        return bytes(objects.store(IStream(kind, len(body), BytesIO(body))).binsha)

    return tree_hash(files, store)


def find_tree(repo: git.Repo, revision: str) -> git.Tree | None:
    """The tree that `REV` or `REV:PATH` names."""
    with suppress(git.GitCommandError):
        found = repo.git.rev_parse("--verify", "--quiet", "--end-of-options", revision)
        return git.Tree(repo, bytes.fromhex(repo.git.rev_parse(f"{found}^{{tree}}")), path="")
    return None


def read_tree(tree: git.Tree, prefix: str = "") -> Files:
    files = {}
    for blob in tree.blobs:
        if blob.mode == blob.link_mode:
            raise BrokenHarness(f"{blob.name} is a link. Put a copy in its place.")
        if not is_clutter(blob.name):
            files[prefix + blob.name] = blob.data_stream.read()
    for inner in tree.trees:
        if not is_clutter(inner.name):
            files |= read_tree(inner, f"{prefix}{inner.name}/")
    return files


def memory_of(repo: git.Repo, revision: str) -> Files | None:
    """What a candidate learned. None if the revision is no candidate, or has no snapshot."""
    if ":" in revision:
        return None
    tags = repo.git.tag("--points-at", f"{revision}^{{}}", "--list", f"{TAGS}/*").split()
    if not tags:
        return None
    tag = revision if revision in tags else tags[0]
    if not (named := re.search(r"^Memory: (\w+)$", repo.git.cat_file("-p", tag), re.MULTILINE)):
        return None
    if (tree := find_tree(repo, named[1])) is None:
        raise InputError(
            f"The memory of {tag} is not in this repository. Fetch it with "
            f"`git fetch REMOTE 'refs/tags/{MEMORY_TAGS}/*:refs/tags/{MEMORY_TAGS}/*'`."
        )
    return read_tree(tree)
