defaults:
  auto_base_path: true
  base_path: /var/lib/slurm/namespaces
  clone_ns_flags: [CLONE_NEWNS, CLONE_NEWPID, CLONE_NEWUSER]
