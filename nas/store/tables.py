"""The tables. Their names are prefixed, since users may share a database with Optuna."""

from sqlalchemy import (
    JSON,
    Boolean,
    Column,
    DateTime,
    Double,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
)
from sqlalchemy import BigInteger as Big

VERSION_TABLE = "nas_version"
REVISION = "0001"

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_name)s",
        "ix": "ix_%(table_name)s_%(column_0_name)s",
    }
)


def _search_id() -> Column[int]:
    return Column("search_id", ForeignKey("nas_searches.id", ondelete="CASCADE"), primary_key=True)


def _of_trial() -> tuple[Column[int], Column[int], ForeignKeyConstraint]:
    return (
        Column("search_id", Integer, primary_key=True),
        Column("trial_id", Integer, primary_key=True),
        ForeignKeyConstraint(
            ["search_id", "trial_id"], ["nas_trials.search_id", "nas_trials.id"], ondelete="CASCADE"
        ),
    )


searches = Table(
    "nas_searches",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("name", String(100), nullable=False, unique=True),
    Column("uid", String(32), nullable=False),
    Column("state", String(16), nullable=False),
    Column("reason", Text),
    Column("spec", JSON, nullable=False),
    Column("folder", Text, nullable=False),
    Column("inputs", JSON, nullable=False),
    Column("environment", JSON, nullable=False),
    Column("trials_wanted", Integer, nullable=False),
    Column("fresh", Boolean, nullable=False),
    Column("notes", JSON, nullable=False),
    Column("tokenizer", Text),
    Column("created", DateTime(timezone=True), nullable=False),
    Column("seconds", Double, nullable=False),
    Column("compute", Double, nullable=False),
    Column("tally", JSON, nullable=False, key="stats"),
    Column("progress", JSON(none_as_null=True)),
    Column("revision", Integer, nullable=False),
    Column("cancelled", Boolean, nullable=False),
    Column("owner", Text),
    Column("lease_until", Double),
)

# A search's latest job. Its lease is the search's.
jobs = Table(
    "nas_jobs",
    metadata,
    _search_id(),
    Column("task", JSON, nullable=False),
    Column("key", String(200), unique=True),
    Column("pending", Boolean, nullable=False, index=True),
    Column("submitted", Double, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("measurements", Integer, nullable=False),
    Column("error", Text),
    Column("exit_status", Integer),
)

metrics = Table(
    "nas_metrics",
    metadata,
    _search_id(),
    Column("name", String(200), primary_key=True),
    Column("position", Integer, nullable=False),
    Column("definition", JSON, nullable=False),
)

shapes = Table(
    "nas_shapes",
    metadata,
    Column("id", String(16), primary_key=True),
    Column("body", JSON, nullable=False),
)

trials = Table(
    "nas_trials",
    metadata,
    _search_id(),
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("shape_id", ForeignKey("nas_shapes.id"), nullable=False),
    Column("knobs", JSON(none_as_null=True)),
    Column("baseline", Boolean, nullable=False),
    Column("state", String(16), nullable=False),
    Column("reason", Text),
    Column("completed", Double),
    Index("uq_nas_trials_shape", "search_id", "shape_id", unique=True),
)

# A key can repeat: a failed measurement may be tried again, and `--fresh` takes one anew.
measurements = Table(
    "nas_measurements",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("key", String(16), nullable=False, index=True),
    Column("setup", String(16), nullable=False, index=True),
    Column("shape_id", ForeignKey("nas_shapes.id"), nullable=False),
    Column("objective", String(200), nullable=False),
    Column("version", JSON, nullable=False),
    Column("conditions", JSON, nullable=False),
    Column("tokens", Big),
    Column("seed", Integer, nullable=False),
    Column("state", String(16), nullable=False),
    Column("value", Double),
    Column("samples", JSON, nullable=False),
    Column("reference", Double),
    Column("interval", JSON(none_as_null=True)),
    Column("source", String(16)),
    Column("metrics", JSON, nullable=False),
    Column("details", JSON, nullable=False),
    Column("warnings", JSON, nullable=False),
    Column("error", Text),
    Column("traceback", Text),
    Column("seconds", Double, nullable=False),
    Column("created", DateTime(timezone=True), nullable=False),
)

readings = Table(
    "nas_readings",
    metadata,
    *_of_trial(),
    Column("metric", String(200), primary_key=True),
    Column("measurement_id", ForeignKey("nas_measurements.id"), primary_key=True, index=True),
    Column("reused", Boolean, nullable=False),
)

# The front of all shapes, and that of the stock ones.
front = Table("nas_front", metadata, *_of_trial(), Column("stock_only", Boolean, primary_key=True))

# Every trial's means as packed numbers, so that a query reads a column and not a row for each trial.
columns = Table(
    "nas_columns",
    metadata,
    _search_id(),
    Column("name", String(300), primary_key=True),
    Column("page", Integer, primary_key=True, autoincrement=False),
    Column("numbers", LargeBinary, nullable=False),
)
