rules:
  unpinned-uses:
    config:
      policies:
        actions/*: ref-pin # GitHub's own; any other action needs a commit hash
  self-repository:
    disable: true # actionlint does not know `uses: $/...` yet, and jobs that use ./ check out only the default branch
