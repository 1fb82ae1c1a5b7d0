"""A CSV file that lists images and their labels."""

import csv
from pathlib import Path

from feint.data.folders import from_files, is_image, visible
from feint.data.images import ImageSet
from feint.data.labels import LABEL_KEYS, SPLITS, as_labels, find_key
from feint.data.reading import Reading
from feint.errors import FeintError

_FILE_KEYS = ["file", "file_name", "path", "file_path", "image", "image_path", "image_name"]
_FILE_KEYS += ["image_id", "img", "id", "name"]
_TARGET_KEYS = ("target_class", "target_label", "target")

Row = tuple[int, list[str]]


def from_csv(path: Path, split: str, reading: Reading) -> ImageSet:
    finder = _Finder(path)
    header, rows = _table(path, finder)
    file_key, label_key = find_key(header, _FILE_KEYS), find_key(header, LABEL_KEYS)
    target_key = find_key([key for key in header if key != label_key], _TARGET_KEYS)
    split_key = find_key(header, ["split"])
    others = [key for key in header if key and key not in (file_key, target_key, split_key)]
    if label_key is None and others:
        raise FeintError(
            f"{path} has no column of labels among {', '.join(others)}; name it label."
        )

    def column(key: str | None) -> list[str] | None:
        if key is None:
            return None
        at = header.index(key)
        for line, cells in rows:
            if at >= len(cells) or not cells[at]:
                raise FeintError(f"Line {line} of {path} has no {key}.")
        return [cells[at] for _, cells in rows]

    if splits := column(split_key):
        present = find_key(splits, SPLITS.get(split, (split,)))
        rows = [
            row for row, name in zip(rows, splits, strict=True) if find_key([name], [f"{present}"])
        ]
    if not rows:
        raise FeintError(f"{path} lists no images{f' in the {split} split' if splits else ''}.")
    files = [
        finder.require(name, line)
        for (line, _), name in zip(rows, column(file_key) or [], strict=True)
    ]
    images = from_files(files, path.parent, reading)
    images.source = str(path)
    images.labels = as_labels(column(label_key), len(files))
    images.targets = as_labels(column(target_key), len(files))
    # The NIPS 2017 competition's table counts classes from 1.
    images.first_label = int(all(find_key(header, [key]) for key in ("ImageId", "TrueLabel")))
    return images


class _Finder:
    """Finds a listed image beside the table or in its ``images`` folder, with or without suffix."""

    def __init__(self, table: Path) -> None:
        self._table = table
        self._folders = [f for f in (table.parent, table.parent / "images") if f.is_dir()]
        self._by_stem: dict[str, list[Path]] = {}
        for file in (file for folder in self._folders for file in visible(folder)):
            if is_image(file):
                self._by_stem.setdefault(file.stem, []).append(file)

    def matches(self, name: str) -> list[Path]:
        if not name or len(name) > 255 * 4 or "\0" in name:
            return []
        paths = (folder / name.replace("\\", "/") for folder in self._folders)
        return [path for path in paths if path.is_file()][:1] or self._by_stem.get(name, [])

    def require(self, name: str, line: int) -> Path:
        found = self.matches(name)
        if len(found) != 1:
            problem = "fits several files" if found else "does not exist"
            raise FeintError(f"Line {line} of {self._table} names {name!r}, which {problem}.")
        return found[0]


def _table(path: Path, finder: _Finder) -> tuple[list[str], list[Row]]:
    """The header and the rows under it, past any title and empty rows."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines(keepends=True)
        tables = [_rows(lines, delimiter) for delimiter in ",;\t|"]
    except UnicodeDecodeError:
        raise FeintError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'.") from None
    except csv.Error as error:
        raise FeintError(f"{path} is not a readable CSV file: {error}.") from None
    rows = max(tables, key=lambda table: sum(len(cells) > 1 for _, cells in table))
    for at, (_, cells) in enumerate(rows[:20]):
        if len(cells) <= 2 and finder.matches(cells[0]):
            return ["file", "label"][: len(cells)], rows[at:]
        if find_key(cells, _FILE_KEYS):
            return cells, [row for row in rows[at + 1 :] if row[1] != cells]
    raise FeintError(f"{path} has no column of image files; name it file.")


def _rows(lines: list[str], delimiter: str) -> list[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [row for row in rows if any(row[1])]
