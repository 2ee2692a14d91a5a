"""Create the tables."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "nas_searches",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("name", sa.String(length=100), nullable=False),
        sa.Column("uid", sa.String(length=32), nullable=False),
        sa.Column("state", sa.String(length=16), nullable=False),
        sa.Column("reason", sa.Text(), nullable=True),
        sa.Column("spec", sa.JSON(), nullable=False),
        sa.Column("folder", sa.Text(), nullable=False),
        sa.Column("inputs", sa.JSON(), nullable=False),
        sa.Column("environment", sa.JSON(), nullable=False),
        sa.Column("trials_wanted", sa.Integer(), nullable=False),
        sa.Column("fresh", sa.Boolean(), nullable=False),
        sa.Column("notes", sa.JSON(), nullable=False),
        sa.Column("tokenizer", sa.Text(), nullable=True),
        sa.Column("created", sa.DateTime(timezone=True), nullable=False),
        sa.Column("seconds", sa.Double(), nullable=False),
        sa.Column("compute", sa.Double(), nullable=False),
        sa.Column("tally", sa.JSON(), nullable=False),
        sa.Column("progress", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("revision", sa.Integer(), nullable=False),
        sa.Column("cancelled", sa.Boolean(), nullable=False),
        sa.Column("owner", sa.Text(), nullable=True),
        sa.Column("lease_until", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("id", name="pk_nas_searches"),
        sa.UniqueConstraint("name", name="uq_nas_searches_name"),
    )
    op.create_table(
        "nas_jobs",
        sa.Column("search_id", sa.Integer(), nullable=False),
        sa.Column("task", sa.JSON(), nullable=False),
        sa.Column("key", sa.String(length=200), nullable=True),
        sa.Column("pending", sa.Boolean(), nullable=False),
        sa.Column("submitted", sa.Double(), nullable=False),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("measurements", sa.Integer(), nullable=False),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("exit_status", sa.Integer(), nullable=True),
        sa.ForeignKeyConstraint(
            ["search_id"], ["nas_searches.id"], name="fk_nas_jobs_search_id", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("search_id", name="pk_nas_jobs"),
        sa.UniqueConstraint("key", name="uq_nas_jobs_key"),
    )
    op.create_index("ix_nas_jobs_pending", "nas_jobs", ["pending"], unique=False)
    op.create_table(
        "nas_columns",
        sa.Column("search_id", sa.Integer(), nullable=False),
        sa.Column("name", sa.String(length=300), nullable=False),
        sa.Column("page", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("numbers", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(
            ["search_id"], ["nas_searches.id"], name="fk_nas_columns_search_id", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("search_id", "name", "page", name="pk_nas_columns"),
    )
    op.create_table(
        "nas_shapes",
        sa.Column("id", sa.String(length=16), nullable=False),
        sa.Column("body", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_nas_shapes"),
    )
    op.create_table(
        "nas_measurements",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("key", sa.String(length=16), nullable=False),
        sa.Column("setup", sa.String(length=16), nullable=False),
        sa.Column("shape_id", sa.String(length=16), nullable=False),
        sa.Column("objective", sa.String(length=200), nullable=False),
        sa.Column("version", sa.JSON(), nullable=False),
        sa.Column("conditions", sa.JSON(), nullable=False),
        sa.Column("tokens", sa.BigInteger(), nullable=True),
        sa.Column("seed", sa.Integer(), nullable=False),
        sa.Column("state", sa.String(length=16), nullable=False),
        sa.Column("value", sa.Double(), nullable=True),
        sa.Column("samples", sa.JSON(), nullable=False),
        sa.Column("reference", sa.Double(), nullable=True),
        sa.Column("interval", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("source", sa.String(length=16), nullable=True),
        sa.Column("metrics", sa.JSON(), nullable=False),
        sa.Column("details", sa.JSON(), nullable=False),
        sa.Column("warnings", sa.JSON(), nullable=False),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("traceback", sa.Text(), nullable=True),
        sa.Column("seconds", sa.Double(), nullable=False),
        sa.Column("created", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(["shape_id"], ["nas_shapes.id"], name="fk_nas_measurements_shape_id"),
        sa.PrimaryKeyConstraint("id", name="pk_nas_measurements"),
    )
    op.create_index("ix_nas_measurements_key", "nas_measurements", ["key"], unique=False)
    op.create_index("ix_nas_measurements_setup", "nas_measurements", ["setup"], unique=False)
    op.create_table(
        "nas_metrics",
        sa.Column("search_id", sa.Integer(), nullable=False),
        sa.Column("name", sa.String(length=200), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("definition", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(
            ["search_id"], ["nas_searches.id"], name="fk_nas_metrics_search_id", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("search_id", "name", name="pk_nas_metrics"),
    )
    op.create_table(
        "nas_trials",
        sa.Column("search_id", sa.Integer(), nullable=False),
        sa.Column("id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("shape_id", sa.String(length=16), nullable=False),
        sa.Column("knobs", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("baseline", sa.Boolean(), nullable=False),
        sa.Column("state", sa.String(length=16), nullable=False),
        sa.Column("reason", sa.Text(), nullable=True),
        sa.Column("completed", sa.Double(), nullable=True),
        sa.ForeignKeyConstraint(
            ["search_id"], ["nas_searches.id"], name="fk_nas_trials_search_id", ondelete="CASCADE"
        ),
        sa.ForeignKeyConstraint(["shape_id"], ["nas_shapes.id"], name="fk_nas_trials_shape_id"),
        sa.PrimaryKeyConstraint("search_id", "id", name="pk_nas_trials"),
    )
    op.create_index("uq_nas_trials_shape", "nas_trials", ["search_id", "shape_id"], unique=True)
    op.create_table(
        "nas_front",
        sa.Column("search_id", sa.Integer(), nullable=False),
        sa.Column("trial_id", sa.Integer(), nullable=False),
        sa.Column("stock_only", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(
            ["search_id", "trial_id"],
            ["nas_trials.search_id", "nas_trials.id"],
            name="fk_nas_front_search_id",
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("search_id", "trial_id", "stock_only", name="pk_nas_front"),
    )
    op.create_table(
        "nas_readings",
        sa.Column("search_id", sa.Integer(), nullable=False),
        sa.Column("trial_id", sa.Integer(), nullable=False),
        sa.Column("metric", sa.String(length=200), nullable=False),
        sa.Column("measurement_id", sa.Integer(), nullable=False),
        sa.Column("reused", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(
            ["measurement_id"], ["nas_measurements.id"], name="fk_nas_readings_measurement_id"
        ),
        sa.ForeignKeyConstraint(
            ["search_id", "trial_id"],
            ["nas_trials.search_id", "nas_trials.id"],
            name="fk_nas_readings_search_id",
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("search_id", "trial_id", "metric", "measurement_id", name="pk_nas_readings"),
    )
    op.create_index("ix_nas_readings_measurement_id", "nas_readings", ["measurement_id"], unique=False)
