"""ROS 1 and 2 bags through rosbags, and MCAP files through mcap. Fields are `topic.field`."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from latent_ssm.data.readers.cells import Table
from latent_ssm.data.readers.faults import reading
from latent_ssm.data.readers.messages import columns, is_picture, picture
from latent_ssm.data.readers.options import Options, fold, listing
from latent_ssm.errors import import_extra

BATCH_BYTES = 1 << 20  # of a topic's messages, held decoded at a time
SAME_CLOCK = pd.Timedelta(seconds=1)  # from a message's own stamp to its arrival
LOG_TIME = "log_time"
Decode = Callable[[bytes], Any]
Message = tuple[str, int, bytes]  # its topic, the nanoseconds at which it was logged, its content


class Bag(NamedTuple):
    decoders: dict[str, Decode | None]  # by topic; None if its type is unknown
    messages: Callable[[Collection[str]], Iterator[Message]]  # of these topics, in time order


def is_bag_folder(path: Path) -> bool:
    return (path / "metadata.yaml").is_file() and any(
        ".db3" in file.suffixes or ".mcap" in file.suffixes for file in path.iterdir()
    )


@contextmanager
def _open_ros(path: Path) -> Iterator[Bag]:
    types = import_extra("rosbags.typesys", "ros")
    standard = types.get_typestore(types.Stores.LATEST)  # older bags do not define their types
    opened = import_extra("rosbags.highlevel", "ros").AnyReader([path], default_typestore=standard)
    with opened as bag:

        def messages(topics: Collection[str]) -> Iterator[Message]:
            chosen = [link for link in bag.connections if link.topic in topics]
            count = 0
            for link, stamp, content in bag.messages(chosen):
                count += 1
                yield link.topic, stamp, content
            if count < (due := sum(link.msgcount for link in chosen)):
                raise EOFError(f"it has {count} of the {due} messages that its index lists")

        store = bag.typestore
        decode = store.deserialize_cdr if bag.is2 else store.deserialize_ros1
        decoders: dict[str, Decode | None] = {
            link.topic: partial(decode, typename=link.msgtype)
            if link.msgtype in store.fielddefs
            else None
            for link in bag.connections
        }
        yield Bag(decoders, messages)


def _mcap_decoder(encoding: str, schema: Any) -> Decode | None:
    if encoding == "json":
        return json.loads
    if encoding == "protobuf":
        factory = import_extra("mcap_protobuf.decoder", "ros").DecoderFactory()
        return factory.decoder_for(encoding, schema)
    if schema is None or schema.encoding not in ("ros1msg", "ros2msg", "ros2idl"):
        return None
    types = import_extra("rosbags.typesys", "ros")
    store, text = types.get_typestore(types.Stores.EMPTY), schema.data.decode()
    name = re.sub(r"^(\w+)/(\w+)$", r"\1/msg/\2", schema.name)
    if schema.encoding == "ros2idl":
        parts = filter(str.strip, re.split(r"={80}\nIDL: .*\n", text))
        defined = {k: v for part in parts for k, v in types.get_types_from_idl(part).items()}
    else:
        defined = types.get_types_from_msg(text, name)
    store.register(defined)
    return partial(
        store.deserialize_cdr if encoding == "cdr" else store.deserialize_ros1, typename=name
    )


@contextmanager
def _open_mcap(path: Path) -> Iterator[Bag]:
    with path.open("rb") as file:
        bag = import_extra("mcap.reader", "ros").make_reader(file, validate_crcs=True)
        summary = bag.get_summary()
        if summary and summary.channels:
            links = [(summary.schemas.get(c.schema_id), c) for c in summary.channels.values()]
        else:
            links = list({c.id: (schema, c) for schema, c, _ in bag.iter_messages()}.values())

        def messages(topics: Collection[str]) -> Iterator[Message]:
            for _, channel, message in bag.iter_messages(list(topics)):
                yield channel.topic, message.log_time, message.data

        yield Bag({c.topic: _mcap_decoder(c.message_encoding, s) for s, c in links}, messages)


def _open(path: Path) -> AbstractContextManager[Bag]:
    return (_open_mcap if path.suffix.lower() == ".mcap" else _open_ros)(path)


class _Topic:
    """The columns of one topic, gathered in batches."""

    def __init__(self, name: str, decode: Decode) -> None:
        self.name, self.decode, self.is_camera = name, decode, False
        self.stamps: list[int] = []
        self.parts: list[pd.DataFrame] = []
        self.batch: list[Any] = []
        self.held = 0

    def add(self, stamp: int, content: bytes) -> None:
        self.stamps.append(stamp)
        self.batch.append(self.decode(content))
        self.held += len(content)
        if self.held > BATCH_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self.batch:
            return
        name, batch = self.name, self.batch
        self.is_camera = is_picture(batch[0])
        if self.is_camera:  # its frames are read later, one at a time
            name, batch = f"{name}.header", [getattr(message, "header", None) for message in batch]
        found = {k: v for k, v in columns(name, batch) if not self.is_camera or v.dtype.kind == "M"}
        self.parts.append(pd.DataFrame(found, index=range(len(batch))))
        self.batch, self.held = [], 0

    def table(self, path: Path, options: Options) -> Table:
        self.flush()
        cells = pd.concat(self.parts, ignore_index=True)
        logged = cells[LOG_TIME] = np.array(self.stamps, np.int64).view("M8[ns]")
        table = Table(str(path), cells, lambda row: f"message {row} of {self.name}", clock=LOG_TIME)
        # A sensor's own stamps are free of the delays on the way, if they are on the bag's clock.
        if (own := f"{self.name}.header.stamp") in cells and options.time != LOG_TIME:
            rising = cells[own].is_monotonic_increasing and cells[own].nunique() > 0.9 * len(cells)
            if rising and (cells[own] - logged).abs().median() < SAME_CLOCK:
                table.clock, table.cells = own, cells.drop(columns=LOG_TIME)
        if self.is_camera:
            table.cameras[self.name] = partial(_frames, path, self.name, self.decode)
        keyed: dict[str, list[str]] = {}
        for name in table.names:  # position[0] is another name for the first of position[joint]
            if match := re.fullmatch(r"(.*)\[\D.*\]", name):
                keyed.setdefault(match[1], []).append(name)
        table.aliases = {f"{a}[{i}]": n for a, names in keyed.items() for i, n in enumerate(names)}
        return table


def read_bag(path: Path, options: Options) -> list[Table]:
    """A table for each topic that is needed."""
    with _open(path) as bag:
        topics = {name: _Topic(name, decode) for name, decode in bag.decoders.items() if decode}
        unknown = [name for name in bag.decoders if name not in topics]
        chosen = _chosen(list(topics), options)
        for name, stamp, content in bag.messages(chosen) if chosen else ():
            topics[name].add(stamp, content)
    tables = [topic.table(path, options) for topic in topics.values() if topic.stamps]
    if unknown and not tables:
        raise ValueError(f"it does not define the message types of {listing(unknown)}")
    if unknown:
        tables[0].notes.append(f"it does not define the message types of {listing(unknown)}.")
    return tables


def _chosen(topics: list[str], options: Options) -> list[str]:
    """The topics that the names begin with. All, if a name leaves its topic out."""
    starts = {fold(name).lstrip("/") + "." for name in options.signals}
    stems = {topic: fold(topic).lstrip("/") + "." for topic in topics}
    found = [[topic for topic in topics if start.startswith(stems[topic])] for start in starts]
    if options.outputs is None or not all(found):
        return topics
    return [topic for topic in topics if any(topic in some for some in found)]


def _frames(path: Path, topic: str, decode: Decode, rows: np.ndarray) -> Iterator[np.ndarray]:
    wanted = set(rows.tolist())
    with reading(path), _open(path) as bag:
        for row, (_, _, content) in zip(range(rows[-1] + 1), bag.messages([topic]), strict=False):
            if row in wanted:
                yield picture(decode(content))
