#include "onnxtrain/loss_scaler.h"

#include "arrays.h"

namespace nb = nanobind;

namespace onnxtrain {

void bind_loss_scaler(nb::module_& module) {
  using Settings = LossScaler::Settings;
  nb::class_<Settings>(module, "LossScalerSettings")
      .def(nb::init<>())
      .def_rw("loss_scale", &Settings::loss_scale)
      .def_rw("automatic_update", &Settings::automatic_update)
      .def_rw("up_scale_window", &Settings::up_scale_window)
      .def_rw("min_loss_scale", &Settings::min_loss_scale)
      .def_rw("max_loss_scale", &Settings::max_loss_scale)
      .def_rw("growth_factor", &Settings::growth_factor)
      .def_rw("backoff_factor", &Settings::backoff_factor)
      .def_rw("patience", &Settings::patience);
  nb::class_<LossScaler>(module, "LossScaler")
      .def(nb::init<const Settings&>())
      .def("settings", &LossScaler::settings)
      .def("loss_scale", &LossScaler::loss_scale)
      .def("set_loss_scale", &LossScaler::set_loss_scale)
      .def("skipped_steps", [](const LossScaler& scaler) { return scaler.state().skipped_steps; })
      .def("update", &LossScaler::update)
      .def("reset", &LossScaler::reset);
}

}  // namespace onnxtrain
