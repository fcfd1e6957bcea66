from art_geometry.cli import main

raise SystemExit(main())
