//! How much memory the process has to work with.

use std::path::Path;

/// A quarter of the machine, which others use too, or half of the container's limit if that is less. The
/// other half is for the program itself, the query workers and the page cache.
pub(crate) fn default_budget_bytes() -> u64 {
    let machine = rustix::system::sysinfo();
    let of_machine = machine.totalram as u64 * u64::from(machine.mem_unit) / 4;
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limit = cgroup_limit(Path::new("/sys/fs/cgroup"), &groups);
    limit.map_or(of_machine, |limit| of_machine.min(limit / 2))
}

/// The lowest limit of the process's control groups and their ancestors, in either version of cgroups.
fn cgroup_limit(mount: &Path, groups: &str) -> Option<u64> {
    let mut files = Vec::new();
    for line in groups.lines() {
        let (root, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => (mount.into(), "memory.max", group),
            [_, "memory", group] => (mount.join("memory"), "memory.limit_in_bytes", group),
            _ => continue,
        };
        let ancestors = Path::new(group.trim_start_matches('/')).ancestors();
        files.extend(ancestors.map(|dir| root.join(dir).join(file)));
    }
    let limit = |file| std::fs::read_to_string(file).ok()?.trim().parse().ok();
    files.into_iter().filter_map(limit).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_above_the_process_counts() -> std::io::Result<()> {
        let mount = tempfile::tempdir()?;
        for (dir, file, limit) in [
            ("slice", "memory.max", "700\n"),
            ("slice/service", "memory.max", "max\n"),
            ("free", "memory.max", "max\n"),
            ("memory", "memory.limit_in_bytes", "500\n"),
        ] {
            std::fs::create_dir_all(mount.path().join(dir))?;
            std::fs::write(mount.path().join(dir).join(file), limit)?;
        }
        let groups = [
            "0::/slice/service\n",
            "0::/free\n",
            "5:cpu:/a\n4:memory:/docker/hidden\n",
            "",
        ];
        let limits = groups.map(|groups| cgroup_limit(mount.path(), groups));
        assert_eq!(limits, [Some(700), None, Some(500), None]);
        Ok(())
    }
}
