# Build the manual into build/site with: mkdocs build --strict -f .mkdocs.yml
site_name: eventbus
site_dir: build/site
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false # It would be loaded from another site.
hooks:
  - docs/.hooks/repository.py
not_in_nav: /examples/

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - "Tasks: building":
      - applications.md
      - transactions.md
      - time.md
      - pools.md
      - partitions.md
      - asyncio.md
      - requests.md
      - streams.md
      - emit.md
      - store.md
      - bridges.md
      - testing.md
  - "Tasks: running":
      - operating.md
      - deploying.md
      - telemetry.md
      - console.md
      - incident.md
      - changing.md
      - asyncapi.md
  - "Tasks: moving and extending":
      - celery.md
      - migrating.md
      - backends.md
      - supervision.md
      - contributing.md
  - Concepts:
      - guarantees.md
      - events.md
      - transports.md
      - architecture.md
  - Reference:
      - reference.md
      - cli.md
      - rabbitmq.md
      - sql.md
      - mqtt.md
      - amqp1.md
      - interop.md
      - benchmarks.md
      - campaign.md
      - changelog.md
