"""Alembic runs this with the connection that `Database` hands it."""

from alembic import context

from nas.store.tables import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
with context.begin_transaction():
    context.run_migrations()
