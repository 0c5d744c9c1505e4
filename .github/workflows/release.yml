name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  version:
    runs-on: ubuntu-24.04
    outputs:
      number: ${{ steps.names.outputs.number }}
      image: ${{ steps.names.outputs.image }}
    steps:
      - uses: actions/checkout@v4
      - id: names
        name: Check that the tag is the project's version
        run: |
          number=$(python3 -c 'import tomllib; print(tomllib.load(open("pyproject.toml", "rb"))["project"]["version"])')
          if [ "$GITHUB_REF_NAME" != "v$number" ]; then
            echo "::error::The tag is $GITHUB_REF_NAME, but pyproject.toml has version $number."
            exit 1
          fi
          echo "number=$number" >> "$GITHUB_OUTPUT"
          echo "image=ghcr.io/${GITHUB_REPOSITORY,,}" >> "$GITHUB_OUTPUT"

  ci:
    needs: version
    uses: ./.github/workflows/ci.yml

  images:
    needs: [version, ci]
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    permissions:
      contents: read
      packages: write
    strategy:
      fail-fast: false
      matrix:
        variant: [cpu, cuda, vulkan]
    env:
      VARIANT: ${{ matrix.variant }}
      IMAGE: ${{ needs.version.outputs.image }}:${{ needs.version.outputs.number }}-${{ matrix.variant }}
    steps:
      - name: Make room for CUDA's toolkit
        if: matrix.variant == 'cuda'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: actions/checkout@v4
      - run: docker build --build-arg VARIANT --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" --tag "$IMAGE" .
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - run: docker push "$IMAGE"

  # Last, so that no chart names an image that is missing.
  packages:
    needs: [version, images]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-helm@v4
      - run: pipx run build --wheel
      - run: scripts/package-chart "$IMAGE" dist
        env:
          IMAGE: ${{ needs.version.outputs.image }}
      - run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --notes "CHANGELOG.md says what changed, and how to upgrade."
        env:
          GH_TOKEN: ${{ github.token }}
