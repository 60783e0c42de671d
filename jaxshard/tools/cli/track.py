"""`jaxshard track`: reading prompts from the command line, and writing masks or a video."""

import contextlib
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageColor

import jaxshard
from jaxshard.core.images.decoding import read_file
from jaxshard.core.images.files import open_image
from jaxshard.core.images.video_files import SUFFIXES, require_pyav, write_video
from jaxshard.core.paths import local_path
from jaxshard.core.text import printable

_PROMPT = re.compile(r"(?:(\d+)(?:@(\d+))?:)?(.+)", re.S)
_FORMS = {"point": "X,Y", "background": "X,Y", "box": "LEFT,TOP,RIGHT,BOTTOM"}
_DEFAULT_RATE = 25  # frames a second, for a folder of images
_DRAFT = "partial-"  # starts the name of the folder in which a run writes
_MASK_FILE = re.compile(r"\d+/\d{5,}\.png")
Prompts = dict[tuple[int, int], dict[str, Any]]  # `add_prompt`'s arguments, by frame and object


def parse_prompts(given: Mapping[str, Sequence[str] | None]) -> Prompts:
    """Reads each option's values, `[ID[@FRAME]:]WHAT`. One with no id is an object by itself."""
    parts = [
        (
            option,
            text,
            *(match.groups() if (match := _PROMPT.fullmatch(text)) else (None, None, "")),
        )
        for option, texts in given.items()
        for text in texts or ()
    ]
    if not parts:
        raise ValueError("Say what to track, with --point X,Y, --box or --mask.")
    last_id = max(int(name or 0) for _, _, name, _, _ in parts)
    prompts: Prompts = {}
    for option, text, name, frame, what in parts:
        if name is None and option == "background":
            raise ValueError(f"Say which object --background {text} is for, as in 1:{text}.")
        last_id += name is None
        prompt = prompts.setdefault((int(frame or 0), int(name or last_id)), {})
        if option in prompt:
            raise ValueError(f"Object {name} has --{option} twice in one frame. Give it one.")
        if option == "mask":
            prompt[option] = _read_mask(local_path(what))
        elif option == "box":
            prompt[option] = _numbers(option, text, what)
        else:
            prompt.setdefault("points", []).append(_numbers(option, text, what))
            prompt.setdefault("labels", []).append(int(option == "point"))
    return prompts


def _read_mask(path: Path) -> np.ndarray:
    """What is opaque in an image that is partly transparent, and otherwise what is not black."""
    raster = read_file(path)
    if raster.alpha is not None and raster.alpha.min() < raster.alpha.max():
        alpha = Image.fromarray(raster.alpha)
        alpha.getexif()[ExifTags.Base.Orientation] = raster.orientation
        levels = np.asarray(open_image(alpha))[..., 0]
        return levels > levels.max() / 2
    levels = np.asarray(open_image(path)).max(-1)
    is_lossy = path.suffix.lower() in (".jpg", ".jpeg")  # whose black is speckled near an edge
    return levels > (levels.max() / 2 if is_lossy else 0)


def _numbers(option: str, text: str, what: str) -> list[float]:
    numbers, form = what.split(","), _FORMS[option]
    are_numbers = all(re.fullmatch(r"\s*-?\d+(\.\d*)?\s*", number) for number in numbers)
    if not are_numbers or len(numbers) != len(form.split(",")):
        raise ValueError(
            f"Cannot read --{option} {text!r}. Write it like {form} or ID@FRAME:{form}."
        )
    return list(map(float, numbers))


def track(
    video: str, out: str, source: str, prompts: Prompts, overwrite: bool, **loading: Any
) -> None:
    """Tracks through every frame into a draft, which replaces `out` if whole and is kept if not."""
    target, frames = local_path(out).resolve(), local_path(video).resolve()
    is_video = target.suffix.lower() in SUFFIXES
    _check_target(target, frames, is_video, overwrite)
    model = jaxshard.from_pretrained(source, cls="Sam2VideoModel", **loading)
    tracker = jaxshard.Sam2VideoPredictor(model, frames)
    for (frame, object_id), prompt in sorted(prompts.items()):
        tracker.add_prompt(frame, object_id, **prompt)
    # Inside a folder that exists, since it may be a mount point, or in one that is read-only.
    home = target if target.is_dir() else target.parent
    home.mkdir(parents=True, exist_ok=True)
    scratch, written = Path(tempfile.mkdtemp(prefix=_DRAFT, dir=home)), 0
    draft = scratch / target.name if is_video else scratch

    def results() -> Iterator[Any]:
        nonlocal written
        for result in tracker.propagate(0):
            yield result
            written += 1

    try:
        if is_video:
            images = (_overlaid(r.image, r.object_ids, r.masks) for r in results())
            write_video(draft, images, tracker.frame_rate or _DEFAULT_RATE)
        else:
            for result in results():
                _write_masks(draft, result.frame, result.object_ids, result.masks)
        _check_target(target, frames, is_video, overwrite)  # again, as hours may have passed
        (Path.replace if is_video else _replace_masks)(draft, target)
    except BaseException:
        if written:
            print(printable(f"The first {written} frames are kept in {draft}"), file=sys.stderr)
        else:
            shutil.rmtree(scratch)
        raise
    shutil.rmtree(scratch)
    print(printable(f"Wrote {out}"))


def _check_target(target: Path, frames: Path, is_video: bool, overwrite: bool) -> None:
    if not frames.exists():
        raise FileNotFoundError(f"There is no video or folder {str(frames)!r}.")
    if frames.is_relative_to(target):
        raise ValueError(f"Writing {target} would replace the video. Choose another OUT.")
    if is_video:
        require_pyav()
    elif re.search("[A-Za-z]", target.suffix) and not target.is_dir():
        raise ValueError(f"OUT must be a folder for masks, or end in {', '.join(SUFFIXES)}.")
    if target.is_dir():
        names = [path.relative_to(target).as_posix() for path in _files_in(target)]
        if is_video or not all(map(_MASK_FILE.fullmatch, names)):
            raise FileExistsError(f"{target} is a folder of other things. Choose another OUT.")
        overwrite = overwrite or not names
    elif target.exists() and not is_video:
        raise FileExistsError(f"{target} is a file, and masks need a folder. Choose another OUT.")
    if target.exists() and not overwrite:
        raise FileExistsError(f"{target} exists. To replace it, pass --overwrite.")


def _files_in(folder: Path) -> Iterator[Path]:
    """Its files and links at any depth, but for hidden ones and drafts."""
    for path in folder.iterdir():
        if not path.name.startswith((".", _DRAFT)):
            yield from _files_in(path) if path.is_dir() and not path.is_symlink() else [path]


def _replace_masks(draft: Path, target: Path) -> None:
    """Only files of masks are deleted, and the objects' folders that this leaves empty."""
    for old in list(_files_in(target)) if target.exists() else ():
        old.unlink()
        with contextlib.suppress(OSError):
            old.parent.rmdir()
    for new in list(_files_in(draft)):
        (target / new.parent.name).mkdir(parents=True, exist_ok=True)
        new.replace(target / new.relative_to(draft))


def _write_masks(folder: Path, frame: int, object_ids: Iterable[int], masks: np.ndarray) -> None:
    for object_id, mask in zip(object_ids, masks, strict=True):
        (folder / str(object_id)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(mask).save(folder / f"{object_id}/{frame:05}.png")


def _overlaid(image: np.ndarray, object_ids: Iterable[int], masks: np.ndarray) -> np.ndarray:
    image = image.copy()
    for object_id, mask in zip(object_ids, masks, strict=True):
        hue = object_id * 137 % 360  # by the golden angle, so that near ids are far apart
        colour = np.array(ImageColor.getrgb(f"hsv({hue},100%,100%)"), np.uint8)
        image[mask] = image[mask] // 2 + colour // 2
    return image
