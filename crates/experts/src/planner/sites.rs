//! Which node each group of experts lives on.

use std::cmp::Reverse;

use super::fill::{index, key};
use super::level::TINY;
use super::matching::match_by_overlap;
use crate::placement::top;
use crate::{Cluster, EMPTY};

/// The sets of live GPUs that groups are kept on. A global plan has one site and one group.
pub(super) struct Sites {
    pub(super) gpus: Vec<Vec<usize>>,
    /// How many groups each site takes.
    quotas: Vec<usize>,
    pub(super) group_size: usize,
    pub(super) per_gpu: usize,
    /// The slots of a layer, on dead GPUs too.
    pub(super) width: usize,
    pub(super) is_by_node: bool,
}

/// The site of each group.
pub(super) type Homes = Vec<usize>;

impl Sites {
    pub(super) fn new(cluster: &Cluster, experts: usize) -> Self {
        let global = Self {
            gpus: vec![cluster.live().collect()],
            quotas: vec![1],
            group_size: experts,
            per_gpu: cluster.per_gpu(),
            width: cluster.slots,
            is_by_node: false,
        };
        global.by_node(cluster, experts).unwrap_or(global)
    }

    /// `None` if the groups do not divide among the nodes, or no longer fit on their live GPUs.
    fn by_node(&self, cluster: &Cluster, experts: usize) -> Option<Self> {
        let (nodes, groups) = cluster.nodes.zip(cluster.groups)?;
        (nodes > 1 && groups.is_multiple_of(nodes)).then_some(())?;
        let on_nodes = self.gpus[0].chunk_by(|&a, &b| cluster.node_of(a) == cluster.node_of(b));
        let (gpus, group_size): (Vec<_>, _) = (on_nodes.map(Vec::from).collect(), experts / groups);
        let mut quotas = vec![1; gpus.len()];
        let fits = |site: usize, quota: usize| quota * group_size <= gpus[site].len() * self.per_gpu;
        (0..gpus.len()).all(|site| fits(site, 1)).then_some(())?;
        for _ in gpus.len()..groups {
            let open = (0..gpus.len()).filter(|&site| fits(site, quotas[site] + 1));
            let site =
                open.map(|site| key((quotas[site] + 1) as f64 / gpus[site].len() as f64, site)).min()?;
            quotas[index(site)] += 1;
        }
        Some(Self { gpus, quotas, group_size, is_by_node: true, ..*self })
    }

    /// The mean GPU load of each site.
    fn means(&self, homes: &Homes, group_loads: &[f64]) -> Vec<f64> {
        let mut means = vec![0.0; self.gpus.len()];
        homes
            .iter()
            .zip(group_loads)
            .for_each(|(&site, load)| means[site] += load / self.gpus[site].len() as f64);
        means
    }

    /// No placement with these homes has a lower top load.
    pub(super) fn bound(&self, homes: &Homes, group_loads: &[f64]) -> f64 {
        top(&self.means(homes, group_loads))
    }

    /// Heaviest first, each group goes to the site where it leaves the lowest mean.
    pub(super) fn greedy(&self, group_loads: &[f64]) -> Homes {
        let mut order: Vec<_> =
            group_loads.iter().enumerate().map(|(group, &load)| key(load, group)).collect();
        order.sort_unstable();
        let (mut homes, mut room, mut totals) =
            (vec![0; order.len()], self.quotas.clone(), vec![0.0; self.gpus.len()]);
        for group in order.into_iter().rev().map(index) {
            let mean =
                |site: usize| key((totals[site] + group_loads[group]) / self.gpus[site].len() as f64, site);
            let site = (0..room.len()).filter(|&site| room[site] > 0).map(mean).min().map_or(0, index);
            homes[group] = site;
            room[site] -= 1;
            totals[site] += group_loads[group];
        }
        homes
    }

    /// Makes the swap of two groups that cools the hottest site most, if any does.
    pub(super) fn improve(&self, homes: &mut Homes, group_loads: &[f64]) -> bool {
        let means = self.means(homes, group_loads);
        let hot = means.iter().enumerate().map(|(site, &mean)| key(mean, site)).max().map_or(0, index);
        let (mut best, mut lowest) = (None, means[hot] - TINY);
        for own in (0..homes.len()).filter(|&group| homes[group] == hot) {
            for (other, &site) in homes.iter().enumerate().filter(|(_, site)| **site != hot) {
                let shift = group_loads[own] - group_loads[other];
                let after = |site: usize, shift: f64| means[site] + shift / self.gpus[site].len() as f64;
                let top = after(hot, -shift).max(after(site, shift));
                if top < lowest {
                    (best, lowest) = (Some((own, other)), top);
                }
            }
        }
        best.inspect(|&(own, other)| homes.swap(own, other)).is_some()
    }

    /// Puts each group on the site that has most of its replicas in `current`, as far as there is room.
    pub(super) fn held(&self, current: &[i32]) -> Homes {
        let groups = self.quotas.iter().sum();
        let mut found = Vec::new();
        for (site, gpus) in self.gpus.iter().enumerate().filter(|_| self.is_by_node) {
            let experts = gpus.iter().flat_map(|gpu| &current[gpu * self.per_gpu..][..self.per_gpu]);
            found.extend(experts.filter(|&&id| id != EMPTY).map(|&id| (id as usize / self.group_size, site)));
        }
        found.sort_unstable();
        let mut ranked: Vec<_> =
            found.chunk_by(|a, b| a == b).map(|run| (Reverse(run.len()), run[0])).collect();
        ranked.sort_unstable();
        let anywhere = (0..groups).flat_map(|group| (0..self.gpus.len()).map(move |site| (group, site)));
        let (mut homes, mut room) = (vec![usize::MAX; groups], self.quotas.clone());
        for (group, site) in ranked.into_iter().map(|(_, pair)| pair).chain(anywhere) {
            if homes[group] == usize::MAX && room[site] > 0 {
                homes[group] = site;
                room[site] -= 1;
            }
        }
        homes
    }

    /// `homes`, with equal sites exchanged so that the most groups stay where `old` has them.
    pub(super) fn relabelled(&self, homes: &Homes, old: &Homes) -> Homes {
        let kind = |site: usize| (self.gpus[site].len(), self.quotas[site]);
        let shared = homes.iter().copied().zip(old.iter().copied()).collect();
        let matched = match_by_overlap(self.gpus.len(), shared, |a, b| kind(a) == kind(b));
        homes.iter().map(|&site| matched[site]).collect()
    }
}
