version: "2"

run:
  build-tags: [cross]

linters:
  default: standard
  enable:
    - copyloopvar
    - durationcheck
    - errorlint
    - misspell
    - nolintlint
    - unconvert
    - wastedassign
  settings:
    misspell:
      ignore-rules: [cancelled, cancelling]
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets:
      - std-error-handling
    rules:
      # A system call returns its errno bare, and io.Reader promises a bare io.EOF.
      - linters: [errorlint]
        source: '([=!]=|case) (io\.EOF|(unix|syscall)\.E[A-Z0-9]+)\b'
      # A switch is reported at its head, where the errnos of its cases do not show.
      - linters: [errorlint]
        path: ^internal/(desk|fdwatch|ibv|pool|ring|socket)/
        text: switch on an error

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
