version: "2"
run:
  build-tags: [hardware, machine]
linters:
  default: standard
  enable:
    - errorlint
    - exhaustive
    - gochecknoglobals
    - gocritic
    - misspell
    - nilerr
    - revive
    - unconvert
    - unparam
  settings:
    exhaustive:
      default-signifies-exhaustive: true
    misspell:
      locale: UK
      mode: restricted
  exclusions:
    rules:
      # Such a global is as constant as a compiled expression, which the linter allows.
      - linters: [gochecknoglobals]
        source: pattern\.Lazy\(
    presets:
      # Closing a file that was only read, and printing to a buffered writer
      # whose Flush reports the failure.
      - std-error-handling
formatters:
  enable:
    - gofmt
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
