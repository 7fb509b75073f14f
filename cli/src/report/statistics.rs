//! A row's totals in the units that are printed.

use gpupower_report::report::Totals;
use gpupower_report::{Rate, to_kwh};
use serde::Serialize;

use super::view::ReportView;

/// The numeric columns of CSV and JSON, in order. `None` is unknown. A column that needs a factor
/// has an outer `Option`, and is absent while the site does not set that factor.
#[derive(Serialize)]
pub struct Statistics {
    pub energy_j: Option<u64>,
    pub kwh: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost: Option<Option<f64>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub co2_kg: Option<Option<f64>>,
    pub avg_w: Option<u64>,
    pub gpu_hours: f64,
    pub idle_gpu_hours: Option<f64>,
    pub jobs: u64,
    pub jobs_without_figure: u64,
    pub jobs_undercounted: u64,
    pub gpu_hours_pct: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub facility_kwh: Option<Option<f64>>,
    pub jobs_self_tuning: u64,
    pub saved_j: Option<i64>,
    pub saved_kwh: Option<f64>,
    pub saved_kwh_low: Option<f64>,
    pub saved_kwh_high: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub saved_cost: Option<Option<f64>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub saved_co2_kg: Option<Option<f64>>,
    pub node_energy_j: Option<u64>,
    pub node_kwh: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_cost: Option<Option<f64>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_co2_kg: Option<Option<f64>>,
    pub jobs_with_node_energy: u64,
    pub jobs_with_node_energy_pct: Option<f64>,
    pub cpu_energy_j: Option<u64>,
    pub memory_energy_j: Option<u64>,
    pub jobs_with_cpu_energy: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ColumnKind {
    Amount,
    Money,
    Whole,
    /// Says nothing about a single job.
    JobCount,
}

/// A column of the table and the page.
pub struct Column {
    pub heading: String,
    pub kind: ColumnKind,
    pub get_value: fn(&Statistics) -> Option<f64>,
}

/// Nine decimals keep a single joule and drop the noise of binary fractions.
pub fn round_value(value: f64) -> f64 {
    (value * 1e9).round() / 1e9
}

pub fn to_rounded_kwh(joules: f64) -> f64 {
    round_value(to_kwh(joules))
}

impl ReportView<'_> {
    fn has_factor(&self, get_factor: fn(&Rate) -> Option<f64>) -> bool {
        self.rates.iter().any(|rate| get_factor(rate).is_some())
    }

    pub fn currency(&self) -> Option<&str> {
        let has_price = self.has_factor(|rate| rate.price_per_kwh);
        has_price.then_some(&self.site.rates.currency)
    }

    pub fn compute_statistics(&self, totals: &Totals) -> Statistics {
        self.compute_statistics_within(totals, &self.report.total)
    }

    /// Shares are those of `whole`.
    pub fn compute_statistics_within(&self, totals: &Totals, whole: &Totals) -> Statistics {
        let if_factor = |get_factor, value: Option<f64>| {
            self.has_factor(get_factor)
                .then_some(value.map(round_value))
        };
        let (charge, savings, nodes) = (totals.charge, totals.savings, totals.nodes);
        let saved_charge = savings.unwrap_or_default().charge;
        let to_hours = |seconds: f64| round_value(seconds / 3600.0);
        Statistics {
            energy_j: totals.energy_j,
            kwh: totals.energy_j.map(|joules| to_rounded_kwh(joules as f64)),
            cost: if_factor(|rate| rate.price_per_kwh, charge.cost),
            co2_kg: if_factor(|rate| rate.co2_kg_per_kwh, charge.co2_kg),
            avg_w: totals.power.compute_mean_watts(),
            gpu_hours: to_hours(totals.gpu_seconds),
            idle_gpu_hours: totals.idle_gpu_seconds.map(to_hours),
            jobs: totals.job_count,
            jobs_without_figure: totals.unmeasured_count,
            jobs_undercounted: totals.undercounted_count,
            gpu_hours_pct: (whole.gpu_seconds > 0.0)
                .then(|| round_value(100.0 * totals.gpu_seconds / whole.gpu_seconds)),
            facility_kwh: if_factor(|rate| rate.pue, charge.facility_kwh),
            jobs_self_tuning: savings.map_or(0, |savings| savings.job_count),
            saved_j: savings.map(|savings| savings.saved_j),
            saved_kwh: savings.map(|savings| to_rounded_kwh(savings.saved_j as f64)),
            saved_kwh_low: savings.map(|savings| to_rounded_kwh(savings.low_j as f64)),
            saved_kwh_high: savings.map(|savings| to_rounded_kwh(savings.high_j as f64)),
            saved_cost: if_factor(|rate| rate.price_per_kwh, saved_charge.cost),
            saved_co2_kg: if_factor(|rate| rate.co2_kg_per_kwh, saved_charge.co2_kg),
            node_energy_j: nodes.node.get_joules(),
            node_kwh: nodes
                .node
                .get_joules()
                .map(|joules| to_rounded_kwh(joules as f64)),
            node_cost: if_factor(|rate| rate.price_per_kwh, nodes.charge.cost),
            node_co2_kg: if_factor(|rate| rate.co2_kg_per_kwh, nodes.charge.co2_kg),
            jobs_with_node_energy: nodes.node.job_count,
            jobs_with_node_energy_pct: (totals.job_count > 0).then(|| {
                round_value(100.0 * nodes.node.job_count as f64 / totals.job_count as f64)
            }),
            cpu_energy_j: nodes.cpu.get_joules(),
            memory_energy_j: nodes.memory.get_joules(),
            jobs_with_cpu_energy: nodes.cpu.job_count,
        }
    }

    pub fn list_columns(&self) -> Vec<Column> {
        use ColumnKind::{Amount, JobCount, Money, Whole};
        let total = self.compute_statistics(&self.report.total);
        let cost_heading = format!("Cost {}", self.site.rates.currency);
        let mut columns = Vec::new();
        let mut add_column = |is_shown: bool, heading: &str, kind, get_value| {
            let heading = heading.trim_end().to_owned();
            columns.extend(is_shown.then_some(Column {
                heading,
                kind,
                get_value,
            }));
        };
        add_column(true, "kWh", Amount, |row| row.kwh);
        add_column(total.cost.is_some(), &cost_heading, Money, |row| row.cost?);
        add_column(total.co2_kg.is_some(), "kg CO2", Amount, |row| row.co2_kg?);
        add_column(total.saved_j.is_some(), "Est. kWh saved", Amount, |row| {
            row.saved_kwh
        });
        let has_node_energy = total.node_kwh.is_some();
        add_column(has_node_energy, "Node kWh", Amount, |row| row.node_kwh);
        add_column(true, "W/GPU", Whole, |row| Some(row.avg_w? as f64));
        add_column(true, "GPU-hours", Amount, |row| Some(row.gpu_hours));
        add_column(true, "Idle GPU-hours", Amount, |row| row.idle_gpu_hours);
        add_column(true, "Jobs", JobCount, |row| Some(row.jobs as f64));
        add_column(has_node_energy, "With node kWh", JobCount, |row| {
            Some(row.jobs_with_node_energy as f64)
        });
        add_column(true, "No reading", JobCount, |row| {
            Some(row.jobs_without_figure as f64)
        });
        columns
    }
}
