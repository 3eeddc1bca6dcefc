# Copy to .github/workflows/. The runner must reach both servers, and have a core to itself.
name: Performance gate

on: pull_request

permissions:
  contents: read
  pull-requests: write

concurrency: performance-gate # two gates at once would load each other's servers

jobs:
  gate:
    runs-on: self-hosted
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install replayer
        env:
          SOURCE: ${{ vars.REPLAYER_SOURCE }} # a wheel, or a git URL
        run: pip install "$SOURCE"
      - name: Play the same traffic at both
        env:
          BASELINE: ${{ vars.BASELINE_URL }}
          CANDIDATE: ${{ vars.CANDIDATE_URL }}
          REPLAYER_API_KEY: ${{ secrets.LLM_API_KEY }}
        run: replayer gate "$BASELINE" "$CANDIDATE" --workload traffic.yaml --wait 10m --out gate
      - name: Comment on the pull request
        if: ${{ !cancelled() && hashFiles('gate/gate.md') != '' }}
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
        run: |
          cat gate/gate.md >> "$GITHUB_STEP_SUMMARY"
          gh pr comment "$NUMBER" --body-file gate/gate.md
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gate
          path: gate
