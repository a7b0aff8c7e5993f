site_name: widrow
site_description: Adaptive filters and interference cancellation with no parameters to tune
use_directory_urls: false  # so that the built pages also open from a local directory

nav:
  - Overview: index.md
  - installing.md
  - results.md
  - demos.md
  - Tasks:
      - cancelling.md
      - preserving.md
      - hum.md
      - events.md
      - echo.md
      - predict.md
      - identify.md
      - equalize.md
      - calibrate.md
  - Filters and networks:
      - filters.md
      - choosing.md
      - networks.md
      - padasip.md
      - matlab.md
  - Files and commands:
      - command-line.md
      - files.md
      - mne.md
      - archives.md
      - saving.md
  - The project:
      - reference.md
      - speed.md
      - architecture.md
      - Changelog: changelog.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      check_paths: true
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_options:
              warn_unknown_params: false  # those that arrive in **options
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
